"""A device that is elsewhere, known only by the tensors that it wrote."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from ulpine.backends.protocol import Identity, Remedy, Run
from ulpine.errors import BackendError, NoReferenceError, UnsupportedError, UsageError
from ulpine.explain.words import count
from ulpine.graph.branches import unfolded
from ulpine.graph.cut import Subgraph, upstream
from ulpine.graph.evaluate import declared_step, evaluate
from ulpine.graph.exposure import exposed
from ulpine.graph.forecast import forecast
from ulpine.graph.functions import nested_nodes
from ulpine.graph.given import Given, fit_inputs, names_text, overridden
from ulpine.graph.model import Graph, Port
from ulpine.graph.tensors import read_tensors
from ulpine.judge.comparison import Tensors, relative_error
from ulpine.judge.faults import Fault, cause
from ulpine.judge.pipeline import Judgement
from ulpine.numerics.formats import BFLOAT16, Array, is_float
from ulpine.numerics.narrow import is_narrow
from ulpine.ops import prepare
from ulpine.ops.node import Node
from ulpine.ops.record import Value
from ulpine.paths import user_path
from ulpine.targets.onnx.stages import is_sized

PREFIX = "dump:"
_MAKE_SEQUENCES = (
    "SplitToSequence",
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceInsert",
    "SequenceErase",
    "SequenceMap",
)
_NO_RUNS = "a dump holds what a device once computed, and cannot run anything; give it to `ulpine check`"
_SCRIPT = '''def run(model_path, feed):
    """Run model.onnx on inputs.npz on the device, and save what it gives as outputs.npz in this folder."""
    if not (HERE / "outputs.npz").exists():
        print(run.__doc__)
        sys.exit(2)
    return np.load(HERE / "outputs.npz")
'''


class Dump:
    """What `--on dump:FILE` names. It stands among the backends, and refuses every run."""

    def __init__(self, spec: str) -> None:
        if not (name := spec.strip()[len(PREFIX) :].strip()):
            raise UsageError("A dump needs its file, as in --on dump:tensors.npz.")
        self.spec, self.path = PREFIX + name, user_path(name)

    def tensors(self, graph: Graph) -> dict[str, Array]:
        """By name. Unnamed ones are the outputs of the model, or of its exposed form."""
        held = read_tensors(self.path, "output", graph.producers)
        if isinstance(held, dict) and not all(key.startswith("arr_") and key not in graph.producers for key in held):
            return held
        names = [port.name for port in exposed(graph)[0].outputs]
        values = list(held.values()) if isinstance(held, dict) else held
        if len(values) not in (len(names), len(graph.outputs)):
            raise UsageError(f"The tensors in {self.path} have no names; save each under its name in the model.")
        return dict(zip(names, values, strict=False))

    def inputs_for(self, graph: Graph, given: Given | None) -> Given | None:
        """The inputs that the device ran on, which only the user or the dump can tell."""
        known = (
            {}
            if given is None
            else {name: one.value for name, one in fit_inputs(overridden(graph, given), given).items()}
        )
        if not (missing := [port.name for port in graph.inputs if port.name not in known]):
            return given
        held = self.tensors(graph)
        if lacking := [name for name in missing if name not in held]:
            raise UsageError(
                f"A dump is judged on the inputs that it was made from; pass {names_text(lacking)} with --inputs."
            )
        return {**known, **{name: held[name] for name in missing}}

    def identity(self) -> Identity:
        return Identity("dump", "", Path(self.path).name)

    def run(self, graph: Graph, feed: Mapping[str, Value], repeat: int = 1) -> Run:
        raise UnsupportedError(_NO_RUNS)

    def remedies(self) -> Sequence[Remedy]:
        return ()

    def script(self, graph: Graph | None = None) -> str:
        return _SCRIPT

    def close(self) -> None:
        """It holds nothing open."""


class DumpTarget:
    is_live = warmed = False
    shader = True  # the device is unknown, and may be a GPU

    def __init__(self, dump: Dump, untouched: Graph, feed: Tensors) -> None:
        held = dump.tensors(untouched)
        if odd := [name for name, x in held.items() if x.dtype.kind == "V" and (x.dtype.names or x.itemsize > 2)]:
            raise UsageError(f"{odd[0]!r} in {dump.path} is not a tensor of numbers; save it in the model's type.")
        graph = unfolded(untouched, feed, held)
        self.model, ports = Subgraph(graph, dict(feed)), forecast(graph, feed)
        ports |= _computed_ports(self.model, [n for n in held if n in graph.producers and not is_sized(ports.get(n))])
        self._tensors: dict[str, Value] = {n: _fitted(x, ports.get(n)) for n, x in held.items() if n in graph.producers}
        for name in self._tensors.keys() & {node.outputs[0] for node in graph.nodes if node.op in _MAKE_SEQUENCES}:
            self._tensors[name] = [np.asarray(element) for element in np.atleast_1d(held[name])]  # NumPy stacks them
        inner = {name for node in nested_nodes(node.proto for node in untouched.nodes) for name in node.output}
        for name in graph.producers.keys() - held.keys():  # a sequence, as `ulpine run` saves one
            elements = list(takewhile(held.__contains__, (f"{name}.{index}" for index in range(len(held)))))
            if elements and inner.isdisjoint(elements):
                self._tensors[name] = [held[element] for element in elements]
                inner.update(elements)
        self.strangers = [name for name in held if name not in inner and name not in self.model.operands]
        if not self._tensors:
            raise UsageError(
                f"{dump.path} holds no tensor that {graph.name} computes (it has {names_text(held)}); "
                "save each under its name in the model, as `ulpine expose` gives them."
            )
        for name in held.keys() & feed.keys():
            rounding = 2 * BFLOAT16.u if is_float(np.asarray(feed[name]).dtype) else 0
            if relative_error(_fitted(held[name], ports.get(name)), feed[name]) > rounding:
                raise UsageError(f"{dump.path} was made from another input {name!r}; pass that one with --inputs.")

    def record(self) -> Iterator[tuple[Node, list[Value]]]:
        prepare(self.model.graph.nodes)
        return ((node, [self._tensors.get(name) for name in node.outputs]) for node in self.model.graph.nodes)

    def untouched(self) -> Sequence[Tensors] | BackendError:
        return [
            {port.name: self._tensors[port.name] for port in self.model.graph.outputs if port.name in self._tensors}
        ]

    def rerun(self, exposed: Sequence[str], repeat: int, *, warm: bool) -> Sequence[Tensors] | BackendError:
        return UnsupportedError(_NO_RUNS)

    def replay(self, subgraph: Subgraph, repeat: int = 1) -> Sequence[Tensors] | BackendError:
        return UnsupportedError(_NO_RUNS)

    def replay_all(self, subgraphs: Sequence[Subgraph]) -> list[Tensors | None]:
        return [None] * len(subgraphs)

    def gaps(self) -> list[Fault]:
        """An output that was saved under another name must not pass unseen."""
        if not self.strangers or all(port.name in self._tensors for port in self.model.graph.outputs):
            return []
        return [Fault("undecided", "unjudged", (), cause("strangers", names=self.strangers))]

    def notes(self, judgement: Judgement) -> tuple[str, ...]:
        trace = judgement.context.trace
        notes = [
            "Nothing was run again. A dump cannot show a fault of other inputs or sizes, results that vary between "
            "runs, or a fusion that the dumped tensors themselves prevented."
        ]
        if lacking := [name for name in trace.graph.producers if name in trace.estimated]:
            notes.append(f"The dump lacks {count(len(lacking), 'tensor')}: {names_text(lacking, 4)}.")
        if self.strangers:
            notes.append(f"The model has no tensors named {names_text(self.strangers, 4)}, so these were not judged.")
        return tuple(notes)


def _computed_ports(model: Subgraph, names: Sequence[str]) -> dict[str, Port]:
    """The types and shapes that cannot be foreseen, as behind a Loop, from a run of the reference."""
    needed = upstream(model.graph, names)
    nodes = tuple(node for node in model.graph.nodes if node in needed)
    try:
        values = evaluate(replace(model.graph, nodes=nodes, outputs=tuple(map(Port, names))), model.feed, declared_step)
    except NoReferenceError:
        return {}
    return {name: Port(name, x.dtype, x.shape) for name, x in values.items() if isinstance(x, np.ndarray)}


def _fitted(value: Array, port: Port | None) -> Array:
    """In its declared type where that loses nothing, and in its shape if it was saved flat."""
    value = np.require(value, value.dtype.newbyteorder("=") if not value.dtype.isnative else None, ["C", "A"])
    if port is None:
        return value
    shape = [size if isinstance(size, int) else -1 for size in port.shape or ()]
    is_padded = [size for size in value.shape if size != 1] == [size for size in shape if size != 1]
    if port.shape is not None and (value.ndim == 1 or is_padded):
        with suppress(ValueError):
            value = value.reshape(shape)
    if port.dtype is None or value.dtype == port.dtype or value.dtype.kind in "OUSc":
        return value
    is_bits = value.dtype.type is np.void or (value.dtype.kind == "u" and is_float(port.dtype))
    if is_bits and is_narrow(port.dtype) and value.itemsize == port.dtype.itemsize:
        return value.view(port.dtype)  # NumPy's files keep only the bits of a type that NumPy does not know
    if value.dtype.type is np.void:
        raise UsageError(f"{port.name!r} in the dump is not a tensor of numbers; save it as {port.dtype.name}.")
    with np.errstate(all="ignore"):
        converted = value.astype(port.dtype)
    is_kept = np.array_equal(converted.astype(value.dtype), value, equal_nan=is_float(value.dtype))
    return converted if is_kept or (is_float(value.dtype) and is_float(port.dtype)) else value

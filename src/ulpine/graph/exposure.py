"""A model with every tensor as an output, to be run where Ulpine is not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ulpine.errors import UsageError
from ulpine.graph.branches import forced, ways_in
from ulpine.graph.cut import expose
from ulpine.graph.forecast import forecast
from ulpine.graph.functions import nested_nodes
from ulpine.graph.inputs import make
from ulpine.graph.model import Graph, Port
from ulpine.graph.proto import claim, from_proto
from ulpine.graph.save import inferred, with_typed_outputs


def exposed(graph: Graph) -> tuple[Graph, list[str]]:
    """The model for any inputs that it takes, and the names of the tensors that stay hidden in its bodies.

    The tensors of an If's branches become outputs too. Those of the branch that a run does not take are a single 0.
    """
    opened = _with_open_branches(graph) if any(node.op == "If" for node in graph.nodes) else graph
    whole = _with_ranks(with_typed_outputs(expose(opened)), graph)
    if graph.ir_version >= 4:  # before that, every weight had to be listed as an input
        whole = replace(whole, inputs=(*whole.inputs, *graph.defaults))
    nodes = (node for node in nested_nodes(node.proto for node in graph.nodes) if node.op_type != "Constant")
    shown = {"", *(port.name for port in whole.outputs)}
    return whole, list(dict.fromkeys(name for node in nodes for name in node.output if name not in shown))


def _with_ranks(whole: Graph, original: Graph) -> Graph:
    """onnx's checker and some runtimes want a rank for each output, which is often known only at given sizes."""
    can_vary = any(n.op == "If" or (n.op == "Squeeze" and len(n.reads) + len(n.attrs) < 2) for n in original.nodes)
    if can_vary or all(port.shape is not None or port.container for port in whole.outputs):
        return whole
    try:
        found = make(original).survey.ports
    except UsageError:  # no inputs can be made for this model
        return whole

    def ranked(port: Port) -> Port:
        known = found.get(port.name)
        if port.shape is not None or port.container or known is None:
            return port
        return Port(port.name, port.dtype or known.dtype, None if known.shape is None else (None,) * len(known.shape))

    return replace(whole, outputs=tuple(map(ranked, whole.outputs)))


def _with_open_branches(graph: Graph) -> Graph:
    model = inferred(graph)
    del model.graph.initializer[:]
    opener = _Opener(graph)
    for node in model.graph.node:
        model.graph.value_info.extend(opener.open(node))
    opened = from_proto(model)
    return replace(graph, nodes=opened.nodes, annotated={**opened.annotated, **graph.annotated}, source=None)


class _Opener:
    """Hands the tensors of branches out through their Ifs, under their own names."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(nested_nodes(node.proto for node in graph.nodes))
        bodies = [attr.g for node in nodes for attr in node.attribute]
        self._uses = Counter(name for node in nodes for name in node.output)
        self._uses.update(entry.name for body in bodies for entry in body.input)
        self._uses.update(entry.name for body in bodies for entry in body.initializer)
        self._ranks = _usual_ranks(graph)
        self._taken = {*self._uses, *graph.weights, *(port.name for port in graph.inputs)}

    def open(self, node: onnx.NodeProto) -> list[onnx.ValueInfoProto]:
        """Gives an If its further outputs, and returns their types."""
        if node.op_type != "If" or node.domain not in ("", "ai.onnx"):
            return []
        branches = [attr.g for attr in node.attribute if attr.HasField("g")]
        tensors = [dict(self._typed_tensors(branch)) for branch in branches]
        shown: dict[str, onnx.TypeProto] = {}
        for name in dict.fromkeys(name for own in tensors for name in own):
            kinds = [own[name] for own in tensors if name in own]
            # A name that another If uses too would be blank here while it has a value there.
            if self._uses[name] == len(kinds) and len({kind.tensor_type.elem_type for kind in kinds}) == 1:
                shown[name] = _loosened(kinds)
        for branch, own in zip(branches, tensors, strict=True):
            inner = {name: claim(f"{name}_inside", self._taken) for name in shown if name in own}
            _rename(branch, inner)
            for name, kind in shown.items():
                output = claim(f"{name}_shown", self._taken)
                if name in own:
                    branch.node.append(helper.make_node("Identity", [inner[name]], [output]))
                else:
                    branch.node.append(_blank(output, kind, self._ranks.get(name, 1)))
                branch.output.append(helper.make_value_info(output, kind))
        node.output.extend(shown)
        self._uses.subtract({name: self._uses[name] - 1 for name in shown})
        return [helper.make_value_info(*entry) for entry in shown.items()]

    def _typed_tensors(self, branch: onnx.GraphProto) -> Iterator[tuple[str, onnx.TypeProto]]:
        """The other branch needs a tensor's type, to make a blank one in its place."""
        for node in branch.node:
            branch.value_info.extend(self.open(node))
        kinds = {
            info.name: info.type for info in (*branch.value_info, *branch.output) if info.type.tensor_type.elem_type
        }
        names = [name for node in branch.node if node.op_type != "Constant" for name in node.output]
        return ((name, kinds[name]) for name in names if name in kinds)


def _loosened(kinds: list[onnx.TypeProto]) -> onnx.TypeProto:
    """The type with every axis open, and with a rank if both branches agree on it."""
    ranks = {len(kind.tensor_type.shape.dim) if kind.tensor_type.HasField("shape") else None for kind in kinds}
    rank = ranks.pop() if len(ranks) == 1 else None
    return helper.make_tensor_type_proto(kinds[0].tensor_type.elem_type, None if rank is None else [None] * rank)


def _blank(name: str, kind: onnx.TypeProto, usual_rank: int) -> onnx.NodeProto:
    """A single 0. Some runtimes refuse an empty tensor, or an If whose branches differ in an output's rank."""
    tensor = kind.tensor_type
    rank = len(tensor.shape.dim) if tensor.HasField("shape") else usual_rank
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    value = np.full((1,) * rank, "" if dtype.kind == "O" else 0, dtype)
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def _usual_ranks(graph: Graph) -> dict[str, int]:
    """Those of the tensors in branches, at the sizes of the inputs that Ulpine would make."""
    ranks: dict[str, int] = {}
    with suppress(UsageError):
        feed = make(graph).feed
        for way in ways_in(graph):
            ports = forecast(unfolded, feed) if (unfolded := forced(graph, way)) else {}
            ranks |= {name: len(port.shape) for name, port in ports.items() if port.shape is not None}
    return ranks


def _rename(branch: onnx.GraphProto, names: Mapping[str, str]) -> None:
    nodes = list(nested_nodes(branch.node))
    for node in nodes:
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(name, name) for name in tensors]
    for body in (branch, *(attr.g for node in nodes for attr in node.attribute if attr.HasField("g"))):
        for info in (*body.output, *body.value_info):
            info.name = names.get(info.name, info.name)

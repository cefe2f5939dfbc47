"""One step of training as one graph: from a batch and the state, to the loss and the next state."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ulpine.errors import UsageError
from ulpine.graph.given import names_text
from ulpine.graph.gradient import parameters, sweep
from ulpine.graph.model import Graph, Port
from ulpine.graph.origins import builder_for, extended, modernised, origin_of
from ulpine.numerics.formats import Array
from ulpine.ops.gradients.builder import Builder, Origin, Var
from ulpine.ops.gradients.rule import Op
from ulpine.ops.node import Node
from ulpine.training import layers
from ulpine.training.losses import with_loss
from ulpine.training.optimisers import Optimiser
from ulpine.training.packing import BLOCK, Pack, packs_of

Arrays: TypeAlias = Mapping[str, Array]
_FLOAT, _INT = np.dtype(np.float32), np.dtype(np.int32)
# The graph's own inputs and outputs.
_FACTORS, _DRAWS, _SQUARES, _ON = (f"ulpine/{name}" for name in ("factors", "draws", "gradient_squares", "training"))


@dataclass(frozen=True)
class Carried:
    """One vector of the state."""

    name: str  # of the graph's input
    pack: Pack
    slot: str = ""  # of the optimiser; none for the model's own weights

    @property
    def output(self) -> str:
        return f"{self.name}/next"

    def key(self, member: str) -> str:
        """A member's name in a checkpoint."""
        return f"ulpine/{self.slot}/{member}" if self.slot else member


@dataclass(frozen=True, eq=False)
class Step:
    graph: Graph
    model: Graph  # for inference, with the weights that it started from
    batch: tuple[Port, ...]
    classes: int | None
    parameters: tuple[Pack, ...]
    state: tuple[Carried, ...]
    optimiser: Optimiser
    dropouts: int
    seed: int

    @property
    def carried(self) -> dict[str, str]:
        return {vector.output: vector.name for vector in self.state}

    @property
    def parameter_names(self) -> list[str]:
        return [name for pack in self.parameters for name in pack.shapes]

    @cached_property
    def fingerprint(self) -> int:
        """Of what training leaves as it is: the model's nodes and its frozen weights."""
        changing, total = {name for vector in self.state for name in vector.pack.shapes}, 0
        for node in self.model.nodes:
            attributes = (attribute.SerializeToString() for attribute in node.proto.attribute)
            total = zlib.crc32(b"".join([ascii((node.op, node.inputs, node.outputs)).encode(), *attributes]), total)
        for name in sorted(self.model.weights.keys() - changing):
            weight = self.model.weights[name]  # one of strings holds addresses, which change with each load
            total = zlib.crc32(ascii(weight.tolist()).encode() if weight.dtype.hasobject else weight.tobytes(), total)
        return total

    def feed(self, number: int, batch: Arrays) -> dict[str, Array]:
        """All but the state. It depends on nothing but the arguments, so any step can be run again."""
        feed = {**batch, _FACTORS: np.array(self.optimiser.factors(number), np.float32)}
        if self.dropouts:
            feed[_DRAWS] = layers.draws_for(self.seed, number, self.dropouts)
        return feed

    def readings(self, outputs: Sequence[Arrays]) -> Array:
        """A row for each step: its loss, and the length of each parameter's gradient."""
        losses = np.array([one[self.graph.outputs[0].name] for one in outputs], np.float64)
        squares = np.array([one[_SQUARES] for one in outputs], np.float64)
        with np.errstate(invalid="ignore"):
            return np.column_stack([losses, np.sqrt(np.add.reduceat(squares, self._first_blocks, axis=1))])

    @cached_property
    def _first_blocks(self) -> list[int]:
        ends = np.cumsum([0, *(pack.length for pack in self.parameters)])
        pairs = zip(self.parameters, ends, strict=False)
        return [(end + start) // BLOCK for pack, end in pairs for _, start, _ in pack.spans()]

    def unpacked(self, state: Arrays) -> dict[str, Array]:
        return {v.key(name): array for v in self.state for name, array in v.pack.parted(state[v.name]).items()}

    def packed(self, tensors: Arrays) -> dict[str, Array]:
        return {v.name: v.pack.joined({name: tensors[v.key(name)] for name in v.pack.shapes}) for v in self.state}

    def first_state(self) -> dict[str, Array]:
        weights = self.model.weights
        return {v.name: np.zeros(v.pack.length, _FLOAT) if v.slot else v.pack.joined(weights) for v in self.state}

    def weights(self, state: Arrays) -> dict[str, Array]:
        """Those of the model that training changes."""
        return {name: array for name, array in self.unpacked(state).items() if name in self.model.weights}


def make_step(source: Graph, loss: str, optimiser: Optimiser, chosen: Sequence[str] | None, seed: int, on: str) -> Step:
    model = layers.for_inference(source)
    objective = with_loss(modernised(model), loss)
    learnt = _learnt(objective.graph, model, chosen)
    norms = [node for node in objective.graph.nodes if node.op == "BatchNormalization"]
    statistics = {name: model.weights[name] for node in norms for name in node.inputs[3:]}
    changing = learnt | statistics
    if others := [name for name, weight in changing.items() if weight.dtype != _FLOAT]:
        raise UsageError(f"Only float32 weights can be trained, unlike {names_text(others)}; export it in float32.")
    if others := [name for name, weight in changing.items() if not np.isfinite(weight).all()]:
        raise UsageError(f"There is NaN or infinity in {names_text(others)}; only finite weights can be trained.")
    forward = _in_training(objective.graph, changing)
    b = builder_for(forward)
    b.any_filters = on.startswith("wgpu")
    batch = objective.graph.inputs

    special = [node for node in forward.nodes if node.op in ("BatchNormalization", "Dropout")]
    measured: dict[str, Var] = {}
    dropouts = 0
    for node in special:
        b.origin = origin_of(node)
        if node.op == "Dropout":
            first, dropouts = dropouts * layers.DRAWS[0], dropouts + 1
            layers.write_dropout(Op(node, b, ()), Var(b, _DRAWS, _INT).slice([0], [first], [first + layers.DRAWS[0]]))
        else:
            measured |= layers.write_batch_norm(Op(node, b, ()))
    (end,) = forward.outputs
    gradients = sweep(forward, b, {end.name: b.tensor(end.name).like(1)}, list(learnt))

    b.origin = Origin("optimiser", b.fresh("optimiser"), "")
    packs = packs_of(learnt)
    state = [*_write_updates(b, packs, gradients, optimiser), *_write_statistics(b, norms, model, measured)]
    inputs = [*batch, Port(_FACTORS, _FLOAT, (len(optimiser.factors(1)),))]
    inputs += [Port(_DRAWS, _INT, (dropouts * layers.DRAWS[0], layers.DRAWS[1]))] if dropouts else []
    inputs += [Port(vector.name, _FLOAT, (vector.pack.length,)) for vector in state]
    outputs = [end, Port(_SQUARES, _FLOAT, (sum(pack.length for pack in packs) // BLOCK,))]
    outputs += [Port(vector.output, _FLOAT, (vector.pack.length,)) for vector in state]
    graph = extended(forward, b, inputs, outputs, replaced=special)
    return Step(graph, model, batch, objective.classes, tuple(packs), tuple(state), optimiser, dropouts, seed)


def _learnt(graph: Graph, model: Graph, chosen: Sequence[str] | None) -> dict[str, Array]:
    names = [name for name in parameters(graph) if name in model.weights] if chosen is None else chosen
    if unknown := [name for name in names if name not in model.weights or name not in graph.weights]:
        known = names_text(parameters(graph))
        raise UsageError(f"The loss depends on no weight called {names_text(unknown)}; choose from {known}.")
    if not names:
        raise UsageError("The model has no parameter to train; its weights must be float initialisers.")
    return {name: model.weights[name] for name in names}


def _in_training(graph: Graph, changing: Arrays) -> Graph:
    """What changes becomes an input, so that no rule takes it for a constant."""
    weights = {name: weight for name, weight in graph.weights.items() if name not in changing}
    return replace(
        graph,
        nodes=tuple(layers.in_training(node, _ON) for node in graph.nodes),
        inputs=(*graph.inputs, *(Port.like(*item) for item in changing.items())),
        weights={**weights, _ON: np.array(True)},
    )


def _write_updates(b: Builder, packs: Sequence[Pack], gradients: Mapping[str, Var], how: Optimiser) -> list[Carried]:
    factors = [Var(b, _FACTORS, _FLOAT).slice([0], [index], [index + 1]) for index in range(len(how.factors(1)))]
    state, squares = [], []
    for number, pack in enumerate(packs):
        vectors = [Carried(f"ulpine/{slot or 'parameters'}{number}", pack, slot) for slot in ("", *how.slots)]
        value, *kept = (Var(b, vector.name, _FLOAT) for vector in vectors)
        pack.write_parted(value)
        gradient = pack.write_joined(b, gradients)
        squares.append((gradient * gradient).reshape([-1, BLOCK]).sum([1], keep=False))
        for vector, new in zip(vectors, how.update(value, gradient, kept, factors), strict=True):
            b.define(vector.output, new)
        state += vectors
    b.define(_SQUARES, b.concat(squares, 0))
    return state


def _write_statistics(b: Builder, norms: Sequence[Node], model: Graph, measured: Mapping[str, Var]) -> list[Carried]:
    """Moves every running statistic towards that of the batch, all in one go."""
    momenta = {
        name: np.full(model.weights[name].shape, node.attrs.get("momentum", 0.9))
        for node in norms
        for name in node.inputs[3:]
    }
    state = [Carried(f"ulpine/statistics{number}", pack) for number, pack in enumerate(packs_of(momenta))]
    for vector in state:
        old, new = Var(b, vector.name, _FLOAT), vector.pack.write_joined(b, measured)
        momentum = vector.pack.joined(momenta)
        vector.pack.write_parted(old)
        b.define(vector.output, old * old.like(momentum) + new * old.like(1 - momentum))
    return state

"""One eager call as a target of the judge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch

from ulpine.errors import BackendError
from ulpine.graph.cut import Subgraph
from ulpine.graph.model import Graph, Port
from ulpine.judge.comparison import Tensors
from ulpine.numerics.formats import Array
from ulpine.ops.aten import schema
from ulpine.ops.aten.invocation import Invocation, results_of
from ulpine.ops.aten.reference import reference
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value
from ulpine.targets.pytorch.program import Program, Step
from ulpine.targets.pytorch.sites import Site
from ulpine.targets.pytorch.tensors import Frozen, copy_of, random_streams_kept, thawed


def run(invocation: Invocation, operands: Sequence[Array]) -> list[Array]:
    """The kernel's outputs for these operands, laid out as those of the call were."""
    tensors = thawed(_frozen(invocation, operands))
    arguments = {name: value for name, value in invocation.bound(tensors).items() if name != "generator"}
    devices = [*(slot.device for slot in invocation.slots), *filter(None, [arguments.get("device")])]
    args, kwargs = schema.by_position(invocation.op, arguments)
    with random_streams_kept(devices if invocation.draws else ()), torch._C._DisableAutocast(), torch.no_grad():
        results = results_of(invocation.op, invocation.op(*args, **kwargs))
    return [copy_of(output) for output in invocation.outputs(results, tensors)]


def _frozen(invocation: Invocation, operands: Sequence[Array]) -> list[Frozen]:
    return [Frozen.like(x, slot.layout, slot.device) for slot, x in zip(invocation.slots, operands, strict=True)]


@dataclass(frozen=True, eq=False)
class CallTarget:
    """Its operands are weights to the judge, since the kernel read exactly those."""

    invocation: Invocation
    operands: Sequence[Array]
    got: Sequence[Array]
    can_replay: bool = True
    shader = is_live = warmed = False

    @cached_property
    def node(self) -> Node:
        inputs = [f"x{slot.index}" for slot in self.invocation.slots]
        outputs = [
            *(f"y{at}" for at, _ in self.invocation.returned),
            *(f"new x{s.index}" for s in self.invocation.written),
        ]
        return self.invocation.node(
            schema.name_of(self.invocation.op), inputs, outputs, partial(reference, self.invocation)
        )

    @property
    def call(self) -> Call:
        return Call(self.node, self.operands, [x.dtype for x in self.operands])

    @cached_property
    def model(self) -> Subgraph:
        outputs = tuple(Port(name, y.dtype) for name, y in zip(self.node.outputs, self.got, strict=True))
        return Subgraph(
            Graph((self.node,), (), outputs, dict(zip(self.node.inputs, self.operands, strict=True)), {}), {}
        )

    def kept(self) -> CallTarget:
        """With copies of its tensors, which the program may overwrite."""
        return replace(self, operands=list(map(np.array, self.operands)), got=list(map(np.array, self.got)))

    def record(self) -> Iterator[tuple[Node, list[Value]]]:
        yield self.node, list(self.got)

    def untouched(self) -> BackendError:
        return BackendError("the call is all there is")

    def rerun(self, exposed: Sequence[str], repeat: int, *, warm: bool) -> BackendError:
        return self.untouched()

    def replay(self, subgraph: Subgraph, repeat: int = 1) -> Sequence[Tensors] | BackendError:
        if not self.can_replay:
            return self.untouched()
        operands = [subgraph.operands[name] for name in self.node.inputs]
        try:
            return [dict(zip(self.node.outputs, run(self.invocation, operands), strict=True)) for _ in range(repeat)]
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            return BackendError(str(error))

    def replay_all(self, subgraphs: Sequence[Subgraph]) -> list[Tensors | None]:
        return [None if isinstance(runs := self.replay(one), BackendError) else runs[0] for one in subgraphs]

    def program(self, subgraph: Subgraph) -> Program:
        """The call on a subgraph's operands. An operand that it overwrites keeps its name."""
        inputs = _frozen(self.invocation, [subgraph.operands[name] for name in self.node.inputs])
        outputs = {at: f"y{at}" for at, _ in self.invocation.returned}
        results = tuple(outputs.get(at, "_") for at in range(self.invocation.count))
        step = Step(self.invocation, self.node.inputs, results, Site())
        return Program(dict(zip(self.node.inputs, inputs, strict=True)), (step,), tuple(outputs.values()))

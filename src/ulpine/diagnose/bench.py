"""A backend under examination, with what has been learnt of its arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ulpine.backends.protocol import Backend, Run
from ulpine.diagnose.agreement import Agreement, agreement
from ulpine.diagnose.arithmetic import Arithmetic, flush_subnormals
from ulpine.diagnose.envelope import Envelope
from ulpine.diagnose.precision import Hypothesis, prove
from ulpine.diagnose.ruling import Ruling, passes, rule
from ulpine.diagnose.window import rule_blurred
from ulpine.errors import BackendError, NoReferenceError
from ulpine.graph.cut import Piece
from ulpine.graph.evaluate import call_of, typed
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Result, Value

Outputs: TypeAlias = Mapping[str, Value]
# Looks for one kind of fault in what a backend made of a piece: gives the ruling that shows it, or None.
Test: TypeAlias = Callable[[Piece, Outputs], Ruling | None]


@dataclass(frozen=True)
class Standing:
    """How one node's outputs stand on their own operands."""

    status: Literal["sound", "imprecise", "suspect"]
    ruling: Ruling
    format: str = ""  # that an imprecise node used
    proved: bool = False  # by a collapsing residual; otherwise it merely fits a format proved at other nodes


@dataclass(frozen=True, eq=False)
class Failure:
    """A piece on which the backend was seen to fail, and the test that saw it."""

    piece: Piece
    got: Outputs
    ruling: Ruling
    test: Test


@dataclass
class Bench:
    backend: Backend
    arithmetic: Arithmetic
    seed: int = 0
    repeat: int = 1  # runs of each piece; raised once the backend is seen to vary
    runs: int = 0
    proofs: dict[str, Node] = field(default_factory=dict)  # by format, the first node at which it was proved
    _likely: dict[str, Hypothesis] = field(default_factory=dict)  # by operator

    def run(self, piece: Piece, repeat: int = 1) -> Run:
        self.runs += 1
        return self.backend.run(piece.graph, piece.feed, repeat)

    def attempts(self, piece: Piece) -> Sequence[Outputs]:
        """What the backend makes of a piece. A crash gives nothing, so that it is never taken for the fault."""
        try:
            return self.run(piece, self.repeat).outputs
        except BackendError:
            return ()

    def trial(self, piece: Piece, test: Test) -> Failure | None:
        for got in self.attempts(piece):
            try:
                if ruling := test(piece, got):
                    return Failure(piece, got, ruling, test)
            except NoReferenceError:
                break
        return None

    def stand(
        self, call: Call, got: Sequence[Value], static: Collection[str], results: Sequence[Result] | None = None
    ) -> Standing:
        """Rules under the declared types first, then under any narrower format that can be or has been proved."""
        declared = self.arithmetic.declared
        plain = ruling = rule(call, got, declared.allowance, results)
        if not passes(ruling) and (flushed := flush_subnormals(call)):
            ruling = rule(flushed, got, declared.allowance)
        if not passes(ruling) and declared.blurs(call, static):
            ruling = rule_blurred(call, got, declared, static)
        if passes(ruling):
            return Standing("sound", ruling)
        if proof := prove(call, got, plain, self.arithmetic, self._likely.get(call.node.op)):
            hypothesis, ruling = proof
            self._likely[call.node.op] = hypothesis
            self.proofs.setdefault(hypothesis.format.name, call.node)
            self.arithmetic = self.arithmetic.knowing(hypothesis.format)
            return Standing("imprecise", ruling, hypothesis.format.name, proved=True)
        if format := self.arithmetic.format_at(call.node):
            ruling = rule_blurred(call, got, self.arithmetic.with_wide_sums, static)
            if passes(ruling):
                return Standing("imprecise", ruling, format)
        return Standing("suspect", ruling)

    def is_wrong(self, piece: Piece, got: Outputs, sample: Outputs | None = None) -> Ruling | None:
        """The test for a result that no rounding explains. One that is as near as a right `sample` needs no reruns."""
        if is_single(piece):
            standing = self.stand(*lone_call(piece, got), piece.graph.weights)
            return standing.ruling if standing.status == "suspect" else None
        envelope = Envelope(piece, self.arithmetic, self.seed)
        if sample and agreement(got, sample, envelope.exact) == Agreement.SAME:
            return None
        ruling = envelope.rule(got)
        return None if passes(ruling) else ruling

    def is_imprecise(self, piece: Piece, got: Outputs) -> Ruling | None:
        """The test for a result that the declared types do not explain."""
        declared = self.arithmetic.declared
        if is_single(piece):
            ruling = rule_blurred(*lone_call(piece, got), declared, piece.graph.weights)
        else:
            ruling = Envelope(piece, declared, self.seed).rule(got)
        return None if passes(ruling) else ruling


def is_single(piece: Piece) -> bool:
    """Whether one record's allowance covers the piece. A node with bodies is a graph of its own."""
    return len(piece.graph.nodes) == 1 and not piece.graph.nodes[0].has_bodies


def lone_call(piece: Piece, got: Outputs) -> tuple[Call, list[Value]]:
    """The one node of a piece with its operands, and the backend's outputs for it."""
    (node,) = piece.graph.nodes
    scope = {name: typed(value) for name, value in piece.operands.items()}
    return call_of(node, scope), [got.get(name) for name in node.outputs]

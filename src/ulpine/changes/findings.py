"""An examination as a `Result`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from ulpine.backends.protocol import Backend
from ulpine.changes.causes import abridged, differences
from ulpine.changes.emulation import Overflow
from ulpine.changes.examination import Examination
from ulpine.changes.ideal import Side, is_conversion, is_narrow
from ulpine.changes.layers import FLOAT_KINDS, Layer
from ulpine.changes.locating import Change
from ulpine.changes.repro import write_change, write_overflow
from ulpine.changes.tables import changed_rows
from ulpine.explain.pictures import error_maps
from ulpine.explain.repro import with_repro
from ulpine.explain.words import count, words
from ulpine.graph.cut import Subgraph, upstream
from ulpine.graph.evaluate import call_of
from ulpine.graph.given import names_text
from ulpine.graph.model import Graph
from ulpine.judge.causes.patterns import extent_of, pattern_of
from ulpine.judge.comparison import Comparison
from ulpine.judge.faults import Failure, Fault, cause
from ulpine.judge.options import Options
from ulpine.judge.results import PRECEDENCE, ErrorMap, Finding, NodeResult, Place, Result, Status
from ulpine.numerics.formats import FLOAT32, format_of
from ulpine.ops import has_products
from ulpine.ops.node import Node
from ulpine.ops.traits import is_random

_NOTICEABLY_CLIPPED = 0.001


class Teller:
    """Puts one examination into words. `graph` is the changed model as it ran, with the branches that it took."""

    def __init__(self, examination: Examination, graph: Graph, backend: Backend, options: Options) -> None:
        self._examination, self.graph, self._backend, self._options = examination, graph, backend, options
        self._changed, self._side = examination.pairing.changed, examination.pairing.original.side

    def result(self, blank: Result, order: Sequence[Layer]) -> Result:
        """`order` has the lossy layers, the worst first."""
        examination = self._examination
        findings = [self._of_change(change) for change in examination.changes]
        findings = _folded(findings)
        findings += [self._of_overflow(examination.overflow)] if examination.overflow else []
        findings += [*self._of_losses(order), *([] if examination.changes else self._gaps())]
        findings += blank.findings
        findings.sort(key=lambda finding: PRECEDENCE.index(finding.verdict))
        sensitivity = max((pair.sensitivity for pair in examination.pairing.pairs.values()), default=0)
        return replace(
            blank,
            findings=tuple(findings),
            nodes=tuple(self._nodes(findings)),
            sensitivity=float(f"{min(max(sensitivity, 2.0**-23), 1):.1e}"),
        )

    def places(self, nodes: Iterable[Node]) -> tuple[Place, ...]:
        own = dict.fromkeys(map(self._changed.lowered.origin, nodes))
        return tuple(Place(n.name or n.label, n.label, n.op, self.graph.position[n]) for n in own)

    def original_names(self, nodes: Iterable[Node]) -> tuple[str, ...]:
        working = (node for node in nodes if not self._side.static.issuperset(node.writes))
        return tuple(dict.fromkeys(node.name or node.label for node in map(self._side.lowered.origin, working)))

    def _of_change(self, change: Change) -> Finding:
        changed, found, comparison = change.pairing.changed, differences(change), change.comparison()
        failed = [node for node in change.nodes if node in changed.refusals][:1]
        nodes = [*failed, *(one.node for one in found if one.node), *_likeliest(changed, change.nodes)]
        theirs = [*(one.original_node for one in found if one.original_node), *change.original_nodes]
        finding = Finding("wrong", "group", self.places(nodes), "", original_nodes=self.original_names(theirs))
        finding = replace(finding, kind="node") if len(finding.places) == 1 else finding
        for node in failed:
            error = changed.refusals[node]
            if error.__cause__ is None:  # the operator is unknown, and has not rejected anything
                return replace(finding, verdict="undecided", kind="unjudged", cause=f"it cannot be computed: {error}")
            return replace(finding, cause=f"it fails on inputs that the original takes: {error}")
        if draw := next((n for n in change.nodes if n.writes[0] in changed.values and _draws(changed, n)), None):
            why = f"the results differ behind {draw.label}, which draws random numbers"
            return replace(finding, verdict="undecided", kind="unjudged", cause=why)
        pattern = words(pattern_of(comparison)) if comparison else "the result is of another kind than the original's"
        evidence = [f"Its result, {change.name}, beside the original's {change.partner}: {pattern}."] * bool(found)
        evidence += [_sentence(one.words) for one in found[1:3]]
        evidence += map(words, extent_of([comparison] if comparison else []))
        evidence.append("Both were computed from the same tensors, with no quantiser or narrow type to round them.")
        finding = replace(finding, cause=found[0].words if found else pattern, evidence=tuple(evidence))
        if any(_is_infinite(changed, name) for node in change.nodes for name in node.reads):
            finding = replace(finding, verdict="model-fault", kind="overflow")
        if comparison is None:
            return finding
        finding = replace(finding, maps=_maps(changed, comparison))
        if self._options.out is None or not change.nodes:
            return finding
        return with_repro(finding, partial(write_change, self._options.out, finding, change, comparison, self._backend))

    def of_tables(self) -> Iterator[Finding]:
        for found in changed_rows(self._examination.pairing):
            rows = abridged(list(map(str, found.rows)))
            why = f"its table differs from the original's in {count(len(found.rows), 'row')}: {rows}"
            evidence = ("Every row was compared, whether or not a sample reads it.",)
            theirs = self.original_names([found.original_node])
            yield Finding("wrong", "node", self.places([found.node]), why, evidence, original_nodes=theirs)

    def _of_overflow(self, overflow: Overflow) -> Finding:
        node, layers = overflow.node, self._examination.layers
        dtype = self._changed.values.get(node.writes[0], (None, None))[1] or np.dtype(np.float32)
        format = format_of(dtype)
        why = f"the {node.op} makes NaN or infinity in {format.name}, and the original does not"
        if overflow.peak is not None:
            why = f"the {node.op} overflows {format.name}: it reaches {overflow.peak:.3g}, past {format.largest:.5g}"
        harm = "gives NaN or infinity" if overflow.harm == np.inf else f"is off by {overflow.harm:.2g} of its range"
        evidence = [f"With every result rounded to its type, {overflow.output} {harm}. A CPU may hide that in float32."]
        if overflow.others:
            evidence.append(f"These overflow too: {names_text([other.label for other in overflow.others], most=4)}.")
        theirs = [other for layer in layers if node in layer.nodes for other in layer.original_nodes[:1]]
        finding = Finding("model-fault", "overflow", self.places([node]), why, tuple(evidence))
        finding = replace(finding, original_nodes=self.original_names(theirs))
        out = self._options.out
        return with_repro(finding, partial(write_overflow, out, finding, overflow, self._backend)) if out else finding

    def of_weak_formula(self) -> Finding:
        """It lies where the error of a run in the declared types grows most."""
        emulation, pairing = self._examination.emulation, self._examination.pairing
        errors = emulation.errors if emulation else {}
        before = [FLOAT32.u, *accumulate(errors.values(), max)]
        rises = {
            node: error / max(last, FLOAT32.u) for (node, error), last in zip(errors.items(), before, strict=False)
        }
        name = next(n for n in max(rises, key=rises.__getitem__).writes if n in pairing.pairs) if rises else ""
        mine, theirs = pairing.regions(name, pairing.pairs[name].partner) if name else (None, None)
        return Finding(
            "imprecise",
            "weak-formula",
            self.places(_likeliest(self._changed, mine.nodes) if mine else ()),
            "the formula is the same in exact arithmetic, but it loses more to rounding than the original's",
            allowed="weak-formula" in self._options.allow,
            original_nodes=self.original_names(theirs.nodes if theirs else ()),
        )

    def _of_losses(self, order: Sequence[Layer]) -> Iterator[Finding]:
        for kind in dict.fromkeys(kind for layer in order for kind in layer.kinds):
            layers = [layer for layer in order if kind in layer.kinds]
            nodes = [*(layer.nodes[0] for layer in layers), *(node for layer in layers for node in layer.kinds[kind])]
            what = f"held in {kind}" if kind in FLOAT_KINDS else f"quantised to {kind[3:]} bits"
            evidence = []
            if not self._examination.changes and not self._examination.pairing.unpaired_outputs:
                evidence.append("With its roundings undone, the model computes what the original does.")
            if (worst := max(layers, key=lambda layer: layer.clipped)).clipped >= _NOTICEABLY_CLIPPED:
                evidence.append(
                    f"A quantiser of {self.places(worst.nodes)[0].label} clips {worst.clipped:.1%} of its values; "
                    "calibrate on data like these."
                )
            yield Finding(
                "imprecise",
                kind,
                self.places(nodes),
                f"{count(len(layers), 'layer')} {'is' if len(layers) == 1 else 'are'} {what}",
                tuple(evidence),
                allowed=kind in self._options.allow,
                original_nodes=self.original_names(node for layer in layers for node in layer.original_nodes[:1]),
            )

    def _gaps(self) -> Iterator[Finding]:
        pairing = self._examination.pairing
        for node, error in list(self._side.refusals.items())[:1]:
            why = f"the original's {node.label} cannot be computed: {error}"
            yield Finding("undecided", "unjudged", (), why, original_nodes=self.original_names([node]))
        if names := [name for name in pairing.unpaired_outputs if name in pairing.unproved]:
            why = f"rounding alone could move {names_text(names)} as far as its values are large, so nothing is proved"
            yield Finding("undecided", "unjudged", (), why)

    def _nodes(self, findings: Sequence[Finding]) -> Iterator[NodeResult]:
        changed, pairing, emulation = self._changed, self._examination.pairing, self._examination.emulation
        statuses: dict[str, tuple[Status, str]] = {}
        for finding in reversed(findings):
            if finding.verdict in ("wrong", "imprecise"):
                note = finding.kind if finding.verdict == "imprecise" else finding.cause
                statuses |= {place.label: (finding.verdict, note) for place in finding.places}
        for node in upstream(changed.graph, pairing.unpaired_outputs, pairing.pairs):
            statuses.setdefault(changed.lowered.origin(node).label, ("unjudged", "it has no like in the original"))
        errors: Mapping[Node, float] = emulation.errors if emulation else {}
        errors = {changed.lowered.origin(node): error for node, error in errors.items()}
        for node in self.graph.nodes:
            value, dtype = changed.values.get(node.outputs[0], (None, None))
            status, note = statuses.get(node.label, ("sound", ""))
            shape, name = (value.shape, np.dtype(dtype).name) if isinstance(value, np.ndarray) else (None, "")
            place = Place(node.name or node.label, node.label, node.op, self.graph.position[node])
            yield NodeResult(place, status, shape, name, accumulated_error=errors.get(node), note=note)


def _likeliest(side: Side, nodes: Sequence[Node]) -> list[Node]:
    return sorted(
        nodes, key=lambda node: (side.static.issuperset(node.writes), is_conversion(node), not has_products(node))
    )


def _is_infinite(side: Side, name: str) -> bool:
    """Whether it is a constant that overflowed as it was narrowed."""
    value, dtype = side.values.get(name, (None, None))
    return name in side.static and is_narrow(dtype) and bool(np.isposinf(value).any())


def _draws(side: Side, node: Node) -> bool:
    return is_random(call_of(node, side.values))


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _maps(side: Side, comparison: Comparison) -> tuple[ErrorMap, ...]:
    failure = Failure(Subgraph(side.graph, {}), {}, [comparison], lambda *_: None)
    return error_maps(Fault("wrong", "node", (), cause("no-pattern"), failure=failure))


def _folded(findings: Sequence[Finding]) -> list[Finding]:
    """A tool makes the same mistake in each block of a model."""
    repeats: dict[object, list[Finding]] = {}
    for finding in findings:
        repeats.setdefault((finding.cause, tuple(place.op for place in finding.places)), []).append(finding)
    return [
        replace(
            first,
            places=tuple(dict.fromkeys(place for one in (first, *others) for place in one.places)),
            original_nodes=tuple(dict.fromkeys(name for one in (first, *others) for name in one.original_nodes)),
            evidence=first.evidence + (words(cause("repeats", others=len(others))),) * bool(others),
        )
        for first, *others in repeats.values()
    ]

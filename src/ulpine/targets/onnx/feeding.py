"""Judging one of a check's feeds: what runs before it on the built model, and which repros it gets."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ulpine.backends.protocol import Backend, Feed
from ulpine.drafts import write_folder
from ulpine.errors import BackendError, CrashError, HangError
from ulpine.graph.acceptance import Candidate
from ulpine.graph.backward import backward_pass
from ulpine.graph.cut import Subgraph
from ulpine.graph.variants import other_values
from ulpine.judge.options import Options
from ulpine.judge.results import Finding, Result
from ulpine.ops.record import Value
from ulpine.targets.onnx import examine
from ulpine.targets.onnx.derived import examine_both_ways
from ulpine.targets.onnx.merging import repeat_of

_WITHOUT_REPRO = ("unjudged", "ambiguous", "expected")


def is_dump(backend: Backend) -> bool:
    """A dump holds the tensors of one run, and can run nothing."""
    return backend.spec.startswith("dump:")


@dataclass(frozen=True)
class Feeding:
    """One feed for one backend."""

    backend: Backend
    candidate: Candidate
    options: Options
    gradients: bool
    other_size: Mapping[str, Value] | None = None  # a feed to run before it
    expected: Mapping[str, Value] | None = None

    def judge(self) -> Result:
        graph, feed, options = self.candidate.graph, self.candidate.feed, self.options
        if not is_dump(self.backend):
            # Other values come last, since a change of size may make a runtime drop what it kept.
            feed = Feed(feed, [other for other in (self.other_size, other_values(graph, feed, options.seed)) if other])
        if not self.gradients:
            return examine.examine(graph, feed, [self.backend], options, self.expected)[0]
        forward = Subgraph(graph, feed)
        return examine_both_ways(forward, backward_pass(forward, options.seed), [self.backend], options, self.expected)[
            0
        ]

    def with_repros(self, findings: Sequence[Finding], new: Sequence[Finding], out: Path | None) -> list[Finding]:
        """Judges the feed again if it showed something new, and keeps the repros of that alone."""
        wanted = [finding for finding in new if not finding.allowed and finding.kind not in _WITHOUT_REPRO]
        if out is None or not wanted:
            return list(findings)
        with tempfile.TemporaryDirectory(prefix="ulpine-", ignore_cleanup_errors=True) as drafts:
            again = list(replace(self, options=replace(self.options, out=Path(drafts))).judge().findings)
            positions = (repeat_of(finding, again) if finding in wanted else None for finding in findings)
            return [
                finding if position is None else _moved(again.pop(position), out)
                for finding, position in zip(findings, positions, strict=True)
            ]

    def crashes(self) -> bool:
        """A runtime may refuse any sizes, but not die on those that the model accepts."""
        try:
            self.backend.run(self.candidate.graph, self.candidate.feed)
        except BackendError as error:
            return isinstance(error, CrashError | HangError)
        return False


def _moved(finding: Finding, out: Path) -> Finding:
    if finding.repro is None:
        return finding
    fill = partial(shutil.copytree, finding.repro, dirs_exist_ok=True)
    try:
        return replace(finding, repro=str(write_folder(out, Path(finding.repro).name, fill)))
    except OSError as error:  # the verdict is worth having without it
        return replace(finding, repro=None, evidence=(*finding.evidence, f"The repro could not be written: {error}"))

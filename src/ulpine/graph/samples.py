"""From what the user gave as inputs and expected outputs to samples, each of which is one run of the model."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ulpine.errors import UsageError
from ulpine.graph.files import require_file
from ulpine.graph.given import Given, names_text
from ulpine.graph.tensors import is_test_data_set
from ulpine.paths import user_path

_PICTURES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp")
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")  # what file managers leave in a folder of pictures


@dataclass(frozen=True)
class Sample:
    name: str  # of its file, its prompt, or "sample 2"
    inputs: Given | None  # None if all are to be made, or come from the prompt
    expected: Given | None = None
    prompt: str | None = None

    @property
    def is_made(self) -> bool:
        return self.inputs is None and self.prompt is None

    @property
    def is_text(self) -> bool:
        return self.prompt is not None or self._ending == ".txt"

    @property
    def is_picture(self) -> bool:
        return self._ending in _PICTURES

    @property
    def _ending(self) -> str:
        return self.inputs.suffix.lower() if isinstance(self.inputs, Path) else ""


def samples_of(inputs: Sequence[Given], expected: Sequence[Given], prompts: Sequence[str] = ()) -> list[Sample]:
    """At least one. No file is read yet. Raises `UsageError` if an expected output belongs to no sample."""
    given, answers = _spread(inputs), _spread(expected)
    samples = [Sample(*entry) for entry in zip(_names(given), given, strict=True)]
    for prompt in prompts:
        if not isinstance(prompt, str) or not prompt:
            raise UsageError(f"A prompt is {prompt!r:.80}; give some text.")
    taken = {sample.name for sample in samples}
    samples += [Sample(repr(text) if text in taken else text, None, prompt=text) for text in dict.fromkeys(prompts)]
    samples = samples or [Sample("", None)]
    if not answers:
        return samples
    if len(samples) == len(answers) == 1:
        return [replace(samples[0], expected=answers[0])]
    paths = [entry for entry in (*given, *answers) if isinstance(entry, Path)]
    if given and len(paths) == len(given) + len(answers):
        paired = _by_name(paths[: len(given)], paths[len(given) :])
        return [replace(sample, expected=paired.get(index)) for index, sample in enumerate(samples)]
    if len(answers) != len(samples):
        raise UsageError(f"There are {len(samples)} samples; give `expected` as a list of as many, or as files.")
    return [replace(sample, expected=answer) for sample, answer in zip(samples, answers, strict=True)]


def _spread(entries: Sequence[Given]) -> list[Given]:
    """Each path as a `Path`, and each folder of samples as what it holds."""
    spread: list[Given] = []
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            spread.append(entry)
        elif os.path.isdir(path := user_path(entry)):  # noqa: PTH112 (never raises)
            spread += _in_folder(path)
        else:
            require_file(path)
            spread.append(path)
    return spread


def _in_folder(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Only hidden names are skipped: a sample passed over in silence could make a check seem sound."""
    try:
        if is_test_data_set(folder):
            return [folder]
        paths, above = [], above | {folder.resolve()}
        for path in sorted(folder.iterdir()):
            # ONNX's test cases keep their model beside their data sets.
            if path.name.startswith(".") or path.name.lower() in _CLUTTER or path.suffix.lower() == ".onnx":
                continue
            if not path.is_dir():
                paths.append(path)
            elif path.resolve() not in above:
                paths += _in_folder(path, above)
    except OSError as error:
        raise UsageError(f"{folder} cannot be read ({error.strerror}); check its permissions.") from error
    if not paths and len(above) == 1:
        raise UsageError(f"{folder} holds no samples; name a file, a folder of them or a test_data_set folder.")
    return paths


def _names(given: Sequence[Given]) -> list[str]:
    """All differ, even if a file is given twice."""
    uses = Counter(entry.name for entry in given if isinstance(entry, Path))
    names: dict[str, None] = {}
    for index, entry in enumerate(given):
        name = (entry.name if uses[entry.name] == 1 else str(entry)) if isinstance(entry, Path) else f"sample {index}"
        names[f"{name} (sample {index})" if name in names else name] = None
    return list(names)


def _by_name(given: Sequence[Path], answers: Sequence[Path]) -> dict[int, Path]:
    """By the position of its sample, each file of expected outputs. Their endings may differ."""
    paired: dict[int, Path] = {}
    by_name, by_stem = defaultdict(list), defaultdict(list)
    for index, path in enumerate(given):
        by_name[path.name].append(index)
        by_stem[path.stem].append(index)
    for answer in answers:
        matches = by_name[answer.name] or by_stem[answer.stem] or by_name[answer.stem]
        if len(matches) != 1 or paired.setdefault(matches[0], answer) != answer:
            raise UsageError(
                f"The expected outputs in {answer} belong to no one sample (the samples: "
                f"{names_text(path.name for path in given)}); give each such file the name of its sample."
            )
    return paired

"""A model's tokenizer and preprocessing in a sweep: its results depend on them, and a cluster needs them."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ulpine.graph.data.companions import Companions
from ulpine.graph.data.preprocessing import are_settings, preprocessing_files
from ulpine.graph.data.text import tokenizer_files
from ulpine.graph.samples import Sample
from ulpine.sweeps.parcels import Files

_ROLE = "companion "


def companion_files(model: str, files: Mapping[str, Files], options: Mapping[str, Any]) -> dict[str, Files]:
    """Those that these samples need, each under a role that ends in the name by which a check looks for it."""
    samples = [Sample("", own.head) for role, own in files.items() if role.startswith("samples")]
    companions = Companions.of_model(model)
    found: dict[str, Path] = {}
    if options["prompt"] or any(sample.is_text for sample in samples):
        found |= tokenizer_files(companions, options["tokenizer"])
    if any(sample.is_picture for sample in samples):
        found |= preprocessing_files(companions, options["preprocess"])
    return {_ROLE + name: Files.at(path) for name, path in found.items()}


def beside_model(paths: Mapping[str, Path], options: Mapping[str, Any]) -> dict[str, Any]:
    """Puts the companions that were sent beside the model that was sent. Gives the options that then apply."""
    for role, path in paths.items():
        if role.startswith(_ROLE):
            shutil.copyfile(path, paths["model"].with_name(role.removeprefix(_ROLE)))
    preprocess = options["preprocess"]
    return {**options, "tokenizer": None, "preprocess": preprocess if preprocess and are_settings(preprocess) else None}

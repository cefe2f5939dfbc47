"""A state of training, in memory and as a safetensors file."""

from __future__ import annotations

import json
import math
import os
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors
import safetensors.numpy

from ulpine.api.targets import replacing
from ulpine.errors import UsageError
from ulpine.training.step import Arrays, Step
from ulpine.training.watch import Watch

FORMAT = 1
_KEY = "ulpine"  # of the metadata


@dataclass(frozen=True, eq=False)
class Snapshot:
    """All that the next step depends on, but for its batch."""

    step: int  # how many are done
    state: Arrays
    watch: Watch


def write_whole(path: Path, content: bytes) -> None:
    """Whatever befalls the process or the machine, the path holds either its old content or the new."""
    with replacing(path) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def save(path: Path, step: Step, snapshot: Snapshot) -> None:
    tensors = step.unpacked(snapshot.state)
    facts = {
        "format": FORMAT,
        "step": snapshot.step,
        "seed": step.seed,
        "model": step.fingerprint,
        "watch": asdict(snapshot.watch),
        "crc32": _checksum(tensors),
    }
    write_whole(path, safetensors.numpy.save(tensors, {_KEY: json.dumps(facts), "step": str(snapshot.step)}))


def load(path: Path, step: Step) -> Snapshot:
    remedy = "move it away, or name another checkpoint"
    try:
        with safetensors.safe_open(path, "numpy") as file:
            facts = json.loads((file.metadata() or {})[_KEY])
            if facts["format"] != FORMAT:
                raise UsageError(f"{path} is a checkpoint of format {facts['format']}, not {FORMAT}; upgrade Ulpine.")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
        number, seed, watch, checksum = int(facts["step"]), facts["seed"], Watch(**facts["watch"]), facts["crc32"]
        fingerprint = facts["model"]
        figures = [figure for figure in asdict(watch).values() if figure is not None]
        if number < 0 or not all(map(math.isfinite, figures)):
            raise ValueError("its step or its expectations are impossible")
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"{path} cannot be read as a checkpoint ({error}); {remedy}.") from error
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} is not a checkpoint of Ulpine's; {remedy}.") from error
    if checksum != _checksum(tensors):
        raise UsageError(f"{path} is damaged: its tensors do not match their checksum; {remedy}.")
    wanted = {name: array.shape for name, array in step.unpacked(step.first_state()).items()}
    if odd := sorted(wanted.items() ^ {name: array.shape for name, array in tensors.items()}.items()):
        raise UsageError(f"{path} is of another model or optimiser, as the tensor {odd[0][0]!r} shows; {remedy}.")
    if fingerprint != step.fingerprint:
        raise UsageError(f"{path} is of another model, whose nodes or frozen weights differ; {remedy}.")
    if seed != step.seed:
        raise UsageError(f"{path} was trained with the seed {seed}, not {step.seed}; give that seed, or {remedy}.")
    return Snapshot(number, step.packed(tensors), watch)


def _checksum(tensors: Arrays) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].ravel().data, total)
    return total

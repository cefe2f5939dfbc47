"""From a picture's file to a model's input."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ulpine.errors import UsageError
from ulpine.graph.data.preprocessing import FILTERS, Preprocessing
from ulpine.graph.files import first_line, require_file, require_modest
from ulpine.graph.given import Fitted, names_text
from ulpine.graph.model import Graph, Port
from ulpine.graph.sizes import IMAGE_SIDE
from ulpine.numerics.formats import Array, is_float

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")  # some of Pillow's other readers start programs
_ORIENTATION = 0x0112


@dataclass(frozen=True)
class PictureInput:
    """The input that takes pictures."""

    port: Port
    channels: int
    is_channels_last: bool
    size: tuple[int | None, ...]  # the height and the width, where the model fixes them
    mask: str = ""  # the input that tells pixels from padding

    @classmethod
    def of(cls, graph: Graph) -> PictureInput:
        mask = next((port.name for port in graph.inputs if port.name == "pixel_mask"), "")
        for port in graph.inputs:
            shape = [axis if isinstance(axis, int) else None for axis in port.shape or [None] * 4]
            if port.container is None and port.shape != () and len(shape) in (3, 4) and port.name != mask:
                first, *_, last = shape[-3:]
                if last in (1, 3) and first not in (1, 3):
                    return cls(port, last, True, tuple(shape[-3:-1]), mask)
                if first in (1, 3) or (first is None and len(shape) == 4):
                    return cls(port, first or 3, False, tuple(shape[-2:]), mask)
        raise UsageError(
            f"No input of the model ({names_text(port.name for port in graph.inputs)}) has the shape of a picture "
            "with 1 or 3 channels; give it tensor files."
        )

    @property
    def side(self) -> int:
        return max(side or 0 for side in self.size) or IMAGE_SIDE


def picture_inputs(path: Path, target: PictureInput, steps: Preprocessing) -> dict[str, Fitted]:
    story = [f"read from {path.name}"]
    picture = _flattened(_read(path, story), "RGB" if target.channels == 3 else "L", story)
    story.append(f"by {steps.origin}")
    pixels = np.asarray(_sized(path, picture, target, steps, story))
    pixels = _normalised(pixels.reshape(*pixels.shape[:2], -1), target, steps, story)
    height, width = pixels.shape[:2]
    pixels = pixels if target.is_channels_last else pixels.transpose(2, 0, 1)
    shape, batch = target.port.shape or (1,) * 4, 1
    if len(shape) == 4:
        batch = shape[0] if isinstance(shape[0], int) else 1
        require_modest(path, (batch, *pixels.shape))
        pixels = np.repeat(pixels[np.newaxis], batch, 0)
        story += [f"{batch} times, to fill the batch"] * (batch > 1)
    mask = {target.mask: Fitted(np.ones((batch, height, width), np.int64), ("ones",))} if target.mask else {}
    return {target.port.name: Fitted(pixels, tuple(story)), **mask}


def _read(path: Path, story: list[str]) -> Image.Image:
    require_file(path)
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            story += ["turned upright"] * (picture.getexif().get(_ORIENTATION, 1) in range(2, 9))
            return ImageOps.exif_transpose(picture)
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's readers has errors of its own
        why = "it is no JPEG or PNG" if isinstance(error, UnidentifiedImageError) else first_line(error)
        raise UsageError(f"{path} cannot be read as a picture ({why}); save or copy it again.") from error


def _flattened(picture: Image.Image, mode: str, story: list[str]) -> Image.Image:
    if picture.mode.startswith("I"):  # 16 bits of grey, which Pillow's conversion would clip
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    if picture.has_transparency_data:
        story.append("laid on white")
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    elif picture.mode != mode:
        story.append("made grey" if mode == "L" else "made RGB")
    return picture.convert(mode)


def _sized(
    path: Path, picture: Image.Image, target: PictureInput, steps: Preprocessing, story: list[str]
) -> Image.Image:
    def resized(height: int, width: int, words: str) -> Image.Image:
        require_modest(path, (height, width, 3))
        story.append(f"{words} {height}x{width} ({steps.filter})")
        return picture.resize((width, height), FILTERS.index(steps.filter))

    if steps.resize:
        picture = resized(*_new_size(picture.height, picture.width, steps), "resized to")
    if steps.crop:
        height, width = steps.crop
        story.append(f"cropped to {height}x{width}")
        left, top = (steps.centring(margin / 2) for margin in (picture.width - width, picture.height - height))
        picture = picture.crop((left, top, left + width, top + height))
    height, width = target.size[0] or picture.height, target.size[1] or picture.width
    return picture if (width, height) == picture.size else resized(height, width, "resized to the model's")


def _new_size(height: int, width: int, steps: Preprocessing) -> tuple[int, int]:
    if len(steps.resize) == 2:
        return steps.resize[0], steps.resize[1]
    shorter, longer = sorted((height, width))
    new = steps.resize[0], steps.resize[0] * longer // shorter
    if steps.longest and new[1] > steps.longest:
        new = max(round(steps.longest * shorter / longer), 1), steps.longest
    return new if height <= width else (new[1], new[0])


def _normalised(pixels: Array, target: PictureInput, steps: Preprocessing, story: list[str]) -> Array:
    """A model that takes integers takes the pixels as they are."""
    dtype = target.port.dtype or np.dtype(np.float32)
    if is_float(dtype):
        mean, std = (np.array(x if target.channels == 3 else [np.mean(x)]) for x in (steps.mean, steps.std))
        pixels = ((pixels * steps.scale - mean) / std).astype(dtype)
        story += [f"divided by {1 / steps.scale:.4g}"] if steps.scale not in (0, 1) else []
        if mean.any() or (std != 1).any():
            story.append("less the mean {}, over {}".format(*("/".join(f"{x:.4g}" for x in y) for y in (mean, std))))
    if steps.channels == "bgr":
        story.append("in the order BGR")
        pixels = pixels[..., ::-1]
    return pixels

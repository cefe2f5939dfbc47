"""How a picture is to be resized and normalised, from a publisher's file or from `--preprocess`."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ulpine.errors import UsageError
from ulpine.graph import hub
from ulpine.graph.data.companions import Companions, read_settings
from ulpine.graph.files import first_line
from ulpine.paths import user_path

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in the order of Pillow's numbers
_FILES = ("preprocessor_config.json", "processor_config.json", "config.json")
_SIGNS = {"image_mean", "do_resize", "do_rescale", "image_processor_type"}  # of a file on pictures, and not on sound
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_WARPED_FROM = 384  # ConvNeXt's processor crops only below this size
_FOLLOWED = {"resize", "center_crop", "rescale", "normalize", "convert_rgb", "flip_channel_order", "flip_channels"}
_LONGEST_SIDE = 2**14
_EXAMPLE = "resize=256,crop=224,scale=1/255,mean=0.485,0.456,0.406,std=0.229,0.224,0.225,filter=bicubic,channels=rgb"


@dataclass(frozen=True)
class Preprocessing:
    """The steps, in this order. Where they leave the size open, or miss the model's, the model's is taken."""

    origin: str  # in words
    resize: tuple[int, ...] = ()  # the shorter side, or the height and the width
    longest: int = 0  # a limit on the longer side
    crop: tuple[int, ...] = ()  # the height and the width, about the centre
    filter: str = "bilinear"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: str = "rgb"
    centring: Callable[[float], int] = math.floor  # of half a margin: transformers rounds down, torchvision to even

    def __post_init__(self) -> None:
        sides = (*self.resize, *self.crop, self.longest or 1)
        if len(self.resize) > 2 or len(self.crop) not in (0, 2) or not all(0 < x <= _LONGEST_SIDE for x in sides):
            raise ValueError(f"a size is a side or HEIGHTxWIDTH, from 1 to {_LONGEST_SIDE}")
        if {len(self.mean), len(self.std)} - {1, 3} or not all(self.std):
            raise ValueError("mean and std have one value or three, and no std is 0")
        if not all(map(math.isfinite, (self.scale, *self.mean, *self.std))):
            raise ValueError("a number is not finite")
        if self.filter not in FILTERS or self.channels not in ("rgb", "bgr"):
            raise ValueError(f"the filter is one of {', '.join(FILTERS)}, and the channels are rgb or bgr")


def preprocessing_for(companions: Companions, option: str | None, side: int) -> Preprocessing:
    """`side` is the size to assume if nothing gives one."""
    try:
        if option is not None and are_settings(option):
            return _of_settings(option)
        for path in preprocessing_files(companions, option).values():
            return _of_path(path)
        origin = "ImageNet's usual steps (assumed; see --preprocess)"
        return Preprocessing(origin, (side * 8 // 7,), 0, (side, side), mean=_IMAGENET[0], std=_IMAGENET[1])
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise UsageError(
            f"The preprocessing of {option or 'the model'} is not understood ({first_line(error)}); "
            f"give settings as in --preprocess {_EXAMPLE}."
        ) from error


def are_settings(option: str) -> bool:
    """As against a place."""
    return "=" in option and not option.startswith(hub.SCHEME) and not os.path.lexists(user_path(option))


def preprocessing_files(companions: Companions, option: str | None) -> dict[str, Path]:
    """The file that tells the steps, if there is one, by the name under which it would lie beside a model."""
    paths: Iterator[Path]
    if option is None:
        paths = filter(None, map(companions.find, _FILES))
    elif are_settings(option):
        return {}
    elif option.startswith(hub.SCHEME) and option.endswith(".json"):
        paths = iter([hub.download(option)])
    elif option.startswith(hub.SCHEME) or user_path(option).is_dir():
        paths = filter(None, map(Companions.at(option).find, _FILES))
    else:
        paths = iter([user_path(option)])
    for path in paths:
        if _picture_settings(path):
            return {path.name if path.name in _FILES else _FILES[0]: path}
    if option is not None:
        raise UsageError(f"{option} says nothing on pictures; name a preprocessor_config.json, or timm's config.json.")
    return {}


def _picture_settings(path: Path) -> Mapping[str, Any]:
    settings = read_settings(path)
    settings = settings.get("pretrained_cfg") or settings.get("image_processor") or settings
    is_for_pictures = isinstance(settings, dict) and (_is_timm(settings) or settings.keys() & _SIGNS)
    return settings if is_for_pictures else {}


def _is_timm(settings: Mapping[str, Any]) -> bool:
    return "input_size" in settings and "mean" in settings


def _of_path(path: Path) -> Preprocessing:
    settings = _picture_settings(path)
    return (_of_timm if _is_timm(settings) else _of_transformers)(path.name, settings)


def _of_timm(name: str, settings: Mapping[str, Any]) -> Preprocessing:
    crop = _sides(settings["input_size"][-2:])
    resize = tuple(math.floor(side / (settings.get("crop_pct") or 0.875)) for side in crop)
    resize = resize if settings.get("crop_mode") == "squash" or crop[0] != crop[1] else resize[:1]
    mean, std = _floats(settings["mean"]), _floats(settings["std"])
    return Preprocessing(
        name, resize, 0, crop, settings.get("interpolation", "bilinear"), mean=mean, std=std, centring=round
    )


def _of_transformers(name: str, settings: Mapping[str, Any]) -> Preprocessing:
    def does(step: str, default: bool = True) -> bool:
        return bool(settings.get(f"do_{step}", default))

    size = settings.get("size") if does("resize") else None
    crop = _sides(settings.get("crop_size")) if does("center_crop") else ()
    longest = (size.get("longest_edge") if isinstance(size, dict) else settings.get("max_size")) or 0
    shorter = size.get("shortest_edge", longest) if isinstance(size, dict) else size if isinstance(size, int) else 0
    resize: tuple[int, ...]
    if shorter and settings.get("crop_pct") and not crop:
        is_warped = shorter >= _WARPED_FROM
        resize = (shorter, shorter) if is_warped else (int(shorter / settings["crop_pct"]),)
        crop = () if is_warped else (shorter, shorter)
    else:
        resize = (shorter,) if shorter and (isinstance(size, dict) or crop or longest) else _sides(size)
    steps = [key for key, value in settings.items() if key.startswith("do_") and value and key[3:] not in _FOLLOWED]
    is_normalised = does("normalize", "image_mean" in settings)
    return Preprocessing(
        f"{name} (without its {', '.join(steps)})" if steps else name,
        resize,
        longest,
        crop,
        FILTERS[settings.get("resample", 2)],
        float(settings.get("rescale_factor", 1 / 255)) if does("rescale") else 1.0,
        _floats(settings.get("image_mean", 0.5) if is_normalised else 0),
        _floats(settings.get("image_std", 0.5) if is_normalised else 1),
        "bgr" if does("flip_channel_order", False) or does("flip_channels", False) else "rgb",
    )


def _of_settings(text: str) -> Preprocessing:
    settings: dict[str, Any] = {}
    for entry in re.split(r"[,;\s]+(?=\w+\s*=)", text.strip().lower()):
        key, _, value = (part.strip() for part in entry.partition("="))
        if key in ("resize", "crop"):
            sides = tuple(map(int, value.split("x")))
            settings[key] = sides * 2 if key == "crop" and len(sides) == 1 else sides
        elif key in ("mean", "std"):
            settings[key] = tuple(map(float, re.split(r"[,:\s]+", value.strip("[]()"))))
        elif key == "scale":
            numerator, _, denominator = value.partition("/")
            settings[key] = float(numerator) / float(denominator or 1)
        elif key in ("filter", "channels"):
            settings[key] = value
        else:
            raise ValueError(f"there is no setting {key!r}")
    return Preprocessing("--preprocess", **settings)


def _sides(size: Any) -> tuple[int, ...]:
    if isinstance(size, dict):
        size = size["height"], size["width"]
    return (size, size) if isinstance(size, int) else tuple(map(int, size or ()))


def _floats(values: Any) -> tuple[float, ...]:
    return tuple(map(float, values if isinstance(values, list) else [values]))

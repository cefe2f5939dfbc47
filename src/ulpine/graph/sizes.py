"""Sizes for the axes that a model leaves open."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from ulpine.errors import UsageError
from ulpine.graph.given import fits, names_text, shape_text
from ulpine.graph.model import Graph, Port
from ulpine.graph.uses import demanded_size, uses_of
from ulpine.numerics.formats import is_float

Shape: TypeAlias = tuple[int, ...]
# By an input's name, its shape; by the name of an axis, its size. The name "" means the only input.
Shapes: TypeAlias = Mapping[str, Sequence[int] | int | str]

TOKENS = 32  # within the position table of even a toy language model
PAST_TOKENS = 8
IMAGE_SIDE = 224  # the usual size, and a multiple of the usual total stride, 32
AUDIO_SAMPLES = 16_000  # a second of speech
_LONGEST_FORMULA = 200  # characters; a longer one could spell a number too large to compute or print


def choose_shapes(graph: Graph, known: Mapping[str, Shape], asked: Shapes) -> dict[str, Shape]:
    """A shape for each tensor input. `known` holds those of the inputs that the user gave."""
    ports = {port.name: port for port in graph.inputs if port.container is None}
    stated, symbols = _read_request(ports, asked)
    for name, shape in known.items():
        if stated.get(name, shape) != shape:
            raise UsageError(
                f"The input {name!r} has shape {shape_text(shape)}, not the {shape_text(stated[name])} of --shape; "
                "drop one of the two."
            )
    shapes = {**stated, **known}
    for name, shape in shapes.items():
        _bind(ports[name], shape, symbols, strict=name not in stated)

    # The length of a mask over past and new tokens follows from the other inputs, so such inputs come last.
    for port in sorted(ports.values(), key=lambda port: any(map(_is_total, port.shape or ()))):
        if port.name not in shapes:
            shapes[port.name] = _choose(graph, port, symbols, shapes)
    return shapes


def is_past(name: str) -> bool:
    """Whether an input holds a language model's cached keys or values."""
    return bool(re.search(r"past|(key|value|k|v|kv)_cache", name.lower()))


def past_tokens(shapes: Mapping[str, Shape]) -> int:
    cached = (shape for name, shape in shapes.items() if is_past(name) and "encoder" not in name and len(shape) > 2)
    return next((shape[-2] for shape in cached), 0)


def new_tokens(shapes: Mapping[str, Shape]) -> int:
    """The length of the model's main sequence."""
    sequences = (shape for name, shape in shapes.items() if len(shape) > 1 and not is_past(name) and "mask" not in name)
    return next((shape[1] for shape in sequences), 1)


def parsed_shapes(asked: Shapes) -> dict[str, Shape]:
    if not isinstance(asked, Mapping):
        raise UsageError(f"`shapes` is {asked!r:.80}; give a dict such as {{'x': (1, 3, 224, 224)}}.")
    return {key: _parse(request) for key, request in asked.items()}


def _read_request(ports: Mapping[str, Port], asked: Shapes) -> tuple[dict[str, Shape], dict[str, int]]:
    axes = [axis for port in ports.values() for axis in port.shape or () if isinstance(axis, str)]
    shapes, symbols = {}, {}
    for key, shape in parsed_shapes(asked).items():
        name = next(iter(ports)) if not key and len(ports) == 1 else key
        if name in ports:
            if not fits(shape, ports[name]):
                raise UsageError(
                    f"The input {name!r} cannot have shape {shape_text(shape)}; "
                    f"keep to the model's {shape_text(ports[name].shape or ())}."
                )
            shapes[name] = shape
        elif name in axes and len(shape) == 1:
            symbols[name] = shape[0]
        else:
            problem = f"The model has no input {name!r}" if name else "A shape needs its input's name"
            raise UsageError(f"{problem}; write --shape NAME=1x3x224x224 with one of {names_text(ports)}.")
    return shapes, symbols


def _parse(request: Sequence[int] | int | str) -> Shape:
    try:
        if isinstance(request, str):
            shape = tuple(int(part) for part in re.split(r"\s*[xX×*,]\s*|\s+", request.strip(" ()[],")))
        else:
            shape = tuple(map(operator.index, request if isinstance(request, Iterable) else [request]))
        if all(0 <= size < 2**63 for size in shape):
            return shape
    except (ValueError, TypeError):
        pass
    raise UsageError(f"{request!r} is not a shape; write whole sizes, as in 1x3x224x224.")


def _bind(port: Port, shape: Shape, symbols: dict[str, int], strict: bool) -> None:
    for axis, size in zip(port.shape or (), shape, strict=False):
        if isinstance(axis, str) and symbols.setdefault(axis, size) != size and strict and axis.isidentifier():
            raise UsageError(
                f"The axis {axis!r} has size {size} in the input {port.name!r} but {symbols[axis]} elsewhere; "
                f"make them agree, or insist with --shape {port.name}={'x'.join(map(str, shape))}."
            )


def _choose(graph: Graph, port: Port, symbols: dict[str, int], others: Mapping[str, Shape]) -> Shape:
    if port.shape is None:
        raise UsageError(f"The model does not give the shape of {port.name!r}; add --shape {port.name}=1x3x224x224.")
    sizes = []
    for index, axis in enumerate(port.shape):
        if isinstance(axis, int):
            sizes.append(axis)
        elif axis in symbols:
            sizes.append(symbols[axis])
        elif _is_total(axis) and any(map(is_past, others)):
            sizes.append(past_tokens(others) + new_tokens(others))
        elif axis and len(axis) <= _LONGEST_FORMULA and re.fullmatch(r"\w+(\s*[+*]\s*\w+)+", axis):
            sizes.append(_evaluate(axis, symbols))
        else:
            sizes.append(_guess(graph, port, index))
        if isinstance(axis, str) and axis != "?":
            symbols[axis] = sizes[-1]
    return tuple(sizes)


def _is_total(axis: int | str | None) -> bool:
    return isinstance(axis, str) and ("total" in axis or ("past" in axis and "+" in axis))


def _evaluate(formula: str, symbols: dict[str, int]) -> int:
    """The value of a sum of products, such as `2*frames + 1`."""
    terms = [[factor.strip() for factor in term.split("*")] for term in formula.split("+")]
    return sum(math.prod(int(f) if f.isdecimal() else symbols.setdefault(f, TOKENS) for f in term) for term in terms)


def _guess(graph: Graph, port: Port, index: int) -> int:
    shape = port.shape or ()
    symbol = str(shape[index] or "").lower()
    rank = len(shape)
    if demanded := demanded_size(uses_of(graph, port.name, reshaped=False), index, rank):
        return demanded
    if "batch" in symbol or (index == 0 and rank > 1 and not re.search("seq|len|time", symbol)):
        return 1
    if is_past(port.name):
        return TOKENS if "encoder" in port.name else PAST_TOKENS
    if rank == 4 and "mask" not in port.name and not re.search("seq|len", symbol):
        is_channels_last = shape[3] in (1, 3) and not isinstance(shape[1], int)
        if "channel" in symbol or (index == 1 and not is_channels_last):
            return 3
        return IMAGE_SIDE if is_channels_last or shape[1] in (1, 3) or not isinstance(shape[1], int) else TOKENS
    is_audio = re.search("audio|wav|pcm|speech|input_values|samples", f"{port.name.lower()} {symbol}")
    if is_audio and index == rank - 1 and port.dtype is not None and is_float(port.dtype):
        return AUDIO_SAMPLES
    return 1 if "encoder" not in symbol and _decodes_one_token(graph) else TOKENS


def _decodes_one_token(graph: Graph) -> bool:
    axes = (str(axis).replace(" ", "") for port in graph.inputs for axis in port.shape or ())
    has_switch = any(port.name == "use_cache_branch" for port in graph.inputs)
    return has_switch or any("past" in axis and axis.endswith("+1") for axis in axes)

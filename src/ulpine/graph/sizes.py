"""Sizes for the axes that a model leaves open."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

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


Role: TypeAlias = Literal["batch", "channels", "side", "audio", "past", "length"]


@dataclass(frozen=True)
class Axis:
    """An axis that neither the model nor the user fixes. One with a symbol stands for all that share it."""

    symbol: str
    input: str  # the first that has it
    index: int
    role: Role
    usual: int  # the size that it gets unless there is a reason for another


def choose_shapes(
    graph: Graph, known: Mapping[str, Shape], asked: Shapes, size_of: Callable[[Axis], int]
) -> dict[str, Shape]:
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
            shapes[port.name] = _choose(graph, port, symbols, shapes, size_of)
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
        if not isinstance(axis, str) or axis == "?":
            continue
        if symbols.setdefault(axis, size) != size and strict and axis.isidentifier():
            raise UsageError(
                f"The axis {axis!r} has size {size} in the input {port.name!r} but {symbols[axis]} elsewhere; "
                f"make them agree, or insist with --shape {port.name}={'x'.join(map(str, shape))}."
            )


def _choose(
    graph: Graph, port: Port, symbols: dict[str, int], others: Mapping[str, Shape], size_of: Callable[[Axis], int]
) -> Shape:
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
            for symbol in re.findall(r"\w+", axis):
                if not symbol.isdecimal() and symbol not in symbols:
                    symbols[symbol] = size_of(Axis(symbol, port.name, index, "length", TOKENS))
            sizes.append(_evaluate(axis, symbols))
        elif demanded := demanded_size(uses_of(graph, port.name, reshaped=False), index, len(port.shape)):
            sizes.append(demanded)
        else:
            symbol = axis if axis and axis != "?" else ""
            sizes.append(size_of(Axis(symbol, port.name, index, *_guess(graph, port, index))))
        if isinstance(axis, str) and axis != "?":
            symbols[axis] = sizes[-1]
    return tuple(sizes)


def _is_total(axis: int | str | None) -> bool:
    return isinstance(axis, str) and ("total" in axis or ("past" in axis and "+" in axis))


def _evaluate(formula: str, symbols: Mapping[str, int]) -> int:
    """The value of a sum of products, such as `2*frames + 1`."""
    terms = [[factor.strip() for factor in term.split("*")] for term in formula.split("+")]
    return sum(math.prod(int(f) if f.isdecimal() else symbols[f] for f in term) for term in terms)


def _guess(graph: Graph, port: Port, index: int) -> tuple[Role, int]:
    shape = port.shape or ()
    symbol = str(shape[index] or "").lower()
    rank = len(shape)
    if "batch" in symbol or (index == 0 and rank > 1 and not re.search("seq|len|time", symbol)):
        return "batch", 1
    if rank == 3 and index == 1 and not symbol and _is_state(graph, port):
        return "batch", 1
    if is_past(port.name):
        return ("length", TOKENS) if "encoder" in port.name else ("past", PAST_TOKENS)
    if rank == 4 and "mask" not in port.name and not re.search("seq|len", symbol):
        is_channels_last = shape[3] in (1, 3) and not isinstance(shape[1], int)
        if "channel" in symbol or (index == 1 and not is_channels_last):
            return "channels", 3
        is_image = is_channels_last or shape[1] in (1, 3) or not isinstance(shape[1], int)
        return ("side", IMAGE_SIDE) if is_image else ("length", TOKENS)
    is_audio = re.search("audio|wav|pcm|speech|input_values|samples", f"{port.name.lower()} {symbol}")
    if is_audio and index == rank - 1 and port.dtype is not None and is_float(port.dtype):
        return "audio", AUDIO_SAMPLES
    return "length", 1 if "encoder" not in symbol and _decodes_one_token(graph) else TOKENS


def _is_state(graph: Graph, port: Port) -> bool:
    """A recurrent layer's state has its layers first, and its batch second."""
    uses = uses_of(graph, port.name, reshaped=True)
    is_initial = any(use.node.op in ("RNN", "GRU", "LSTM") and use.position in (5, 6) for use in uses)
    return is_initial or bool(re.fullmatch(r"state|[hc]_?0?", port.name.lower()))


def _decodes_one_token(graph: Graph) -> bool:
    axes = (str(axis).replace(" ", "") for port in graph.inputs for axis in port.shape or ())
    has_switch = any(port.name == "use_cache_branch" for port in graph.inputs)
    return has_switch or any("past" in axis and axis.endswith("+1") for axis in axes)

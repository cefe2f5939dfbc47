"""Matching the user's tensors to a graph's inputs or outputs, and saying what had to be changed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ulpine.errors import UsageError
from ulpine.graph.model import Graph, Port
from ulpine.graph.tensors import read_tensors
from ulpine.numerics.formats import Array, DType, is_float
from ulpine.numerics.narrow import is_narrow
from ulpine.ops.record import Value
from ulpine.paths import user_path

# A file or folder; tensors by name; tensors in the model's order; or the first tensor alone.
Given: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any] | Array

_MOST_CHANNELS = 4  # of an image


@dataclass(frozen=True)
class Fitted:
    value: Value
    story: tuple[str, ...]  # where it came from, then each change


def overridden(graph: Graph, given: Given | None) -> Graph:
    """The graph in which each input with an initialiser that `given` names is a plain input.

    The initialiser goes, since some runtimes would take it for a constant.
    """
    if graph.defaults and isinstance(given, str | os.PathLike):
        given = read_tensors(user_path(given), "input", [port.name for port in (*graph.inputs, *graph.defaults)])
    fed = {port.name: port for port in graph.defaults if isinstance(given, Mapping) and port.name in given}
    if not fed:
        return graph
    return replace(
        graph,
        inputs=(*graph.inputs, *fed.values()),
        weights={name: weight for name, weight in graph.weights.items() if name not in fed},
        defaults=tuple(port for port in graph.defaults if port.name not in fed),
        source=None,
    )


def fit_inputs(graph: Graph, given: Given) -> dict[str, Fitted]:
    """Those inputs that `given` holds, each in the type and shape that the graph declares."""
    matched = _match(given, "input", graph.inputs, graph.outputs)
    return {port.name: _fit_input(port, fitted) for port, fitted in matched}


def fit_expected(graph: Graph, given: Given) -> dict[str, Value]:
    """Expected outputs by name. Floats keep their own precision, and a shape that differs is left for the judge."""
    expected = {}
    for port, fitted in _match(given, "output", graph.outputs, graph.inputs):
        if port.container is None:
            fitted = _as_array(port, fitted, "output")
            if port.dtype is not None and not (is_float(port.dtype) and is_float(fitted.value.dtype)):
                fitted = _converted(port, port.dtype, fitted, "output")
            fitted = _rearranged(port, fitted) or fitted
        expected[port.name] = fitted.value
    return expected


def fits(shape: Sequence[int], port: Port) -> bool:
    if port.shape is None:
        return True
    if len(shape) != len(port.shape):
        return False
    return all(size == axis for size, axis in zip(shape, port.shape, strict=True) if isinstance(axis, int))


def shape_text(shape: Sequence[int | str | None]) -> str:
    return "[" + ", ".join("?" if axis is None else str(axis) for axis in shape) + "]"


def names_text(names: Iterable[str], most: int = 8) -> str:
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest if quoted else "none"


def _match(given: Given, role: str, ports: Sequence[Port], others: Sequence[Port]) -> list[tuple[Port, Fitted]]:
    """`others` are the ports of the other role: one file may well hold inputs and outputs together."""
    names = [port.name for port in ports]
    origin, holder = "given", f"the {role}s given"
    if isinstance(given, str | os.PathLike):
        path = user_path(given)
        origin, holder = f"read from {path.name}", str(path)
        given = read_tensors(path, role, names)

    if isinstance(given, Mapping):
        unnamed = [f"arr_{index}" for index in range(len(given))]  # as `numpy.savez` calls them
        if set(given) == set(unnamed) and not set(given) <= set(names):
            given = [given[key] for key in unnamed]

    if isinstance(given, Mapping):
        unknown = [name for name in given if name not in names]
        if len(unknown) < len(given):
            unknown = [name for name in unknown if all(name != port.name for port in others)]
        if unknown:
            raise UsageError(
                f"The model has no {role} {unknown[0]!r} (its {role}s: {names_text(names)}); "
                f"rename or remove it in {holder}."
            )
        named = [(port, given[port.name]) for port in ports if port.name in given]
        return [(port, value if isinstance(value, Fitted) else Fitted(value, (origin,))) for port, value in named]

    values = given if isinstance(given, list | tuple) else [given]
    if len(values) > len(ports):
        raise UsageError(
            f"There are {len(values)} unnamed tensors in {holder}, more than the model's {role}s "
            f"({names_text(names)}); name them as the model does."
        )
    origin += " by position" if len(ports) > 1 else ""
    return [(port, Fitted(value, (origin,))) for port, value in zip(ports, values, strict=False)]


def _fit_input(port: Port, fitted: Fitted) -> Fitted:
    if port.container is not None:
        return fitted
    fitted = _as_array(port, fitted, "input")
    if port.dtype is not None:
        fitted = _converted(port, port.dtype, fitted, "input")
    arranged = _rearranged(port, fitted)
    if arranged is None:
        raise UsageError(
            f"The input {port.name!r} has shape {shape_text(fitted.value.shape)}; "
            f"give it the shape that the model takes, {shape_text(port.shape or ())}."
        )
    return Fitted(arranged.value, (*arranged.story, *_not_finite(arranged.value)))


def _not_finite(value: Array) -> list[str]:
    """A backend is right to make NaN of such numbers, so `sound` says little of inputs that are full of them."""
    if not is_float(value.dtype) or np.isfinite(value).all():
        return []
    counts = {"NaN": np.count_nonzero(np.isnan(value)), "infinite": np.count_nonzero(np.isinf(value))}
    return [f"{count:,} of {value.size:,} are {what}" for what, count in counts.items() if count]


def _as_array(port: Port, fitted: Fitted, role: str) -> Fitted:
    if fitted.value is None:
        raise UsageError(f"The {role} {port.name!r} is None; pass a NumPy array.")
    try:
        value = np.asarray(fitted.value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"The {role} {port.name!r} is not an array ({error}); pass a NumPy array.") from error
    # NumPy's files keep only the width of a type that NumPy does not know, such as bfloat16.
    is_nameless = value.dtype.type is np.void and value.dtype.names is None
    if is_nameless and port.dtype is not None and is_narrow(port.dtype) and port.dtype.itemsize == value.itemsize:
        value = value.view(port.dtype)
    native = value.dtype if value.dtype.isnative else value.dtype.newbyteorder("=")
    return replace(fitted, value=np.require(value, native, ["C", "A"]))


def _converted(port: Port, dtype: DType, fitted: Fitted, role: str) -> Fitted:
    value = fitted.value
    if value.dtype == dtype:
        return fitted
    if dtype.kind == "O" and value.dtype.kind in "US":
        return replace(fitted, value=value.astype(str).astype(object))

    obstacle = ""
    if (_is_real(value.dtype) and (_is_real(dtype) or dtype.kind == "c")) or value.dtype.kind == dtype.kind == "c":
        with np.errstate(all="ignore"):
            converted = value.astype(dtype)
            common = np.complex128 if dtype.kind == "c" else np.float64
            before, after = value.astype(common), converted.astype(common)
            # Above 2**53, float64 itself rounds, so integers must also survive the way back.
            returns = value.dtype.kind not in "iu" or np.array_equal(converted.real.astype(value.dtype), value)
        if returns and np.array_equal(before, after, equal_nan=True):
            return Fitted(converted, (*fitted.story, f"converted from {value.dtype.name} without loss"))
        is_rounding = dtype.kind == "c" or (is_float(value.dtype) and is_float(dtype))
        if is_rounding and np.array_equal(np.isfinite(before), np.isfinite(after)):
            return Fitted(converted, (*fitted.story, f"rounded from {value.dtype.name}"))
        obstacle = f", with values that {dtype.name} cannot hold"
    raise UsageError(
        f"The {role} {port.name!r} is {_type_text(value.dtype)}{obstacle}; "
        f"give it the model's type, {_type_text(dtype)}."
    )


def _is_real(dtype: DType) -> bool:
    return dtype.kind in "biuf" or is_narrow(dtype)


def _type_text(dtype: DType) -> str:
    return "text" if dtype.kind in "OUS" else dtype.name


def _rearranged(port: Port, fitted: Fitted) -> Fitted | None:
    """The tensor in the port's shape, where it is plain how to get there."""
    value, story = fitted.value, fitted.story
    if fits(value.shape, port):
        return fitted
    if port.shape == () and value.shape == (1,):
        return Fitted(value.reshape(()), (*story, "made a scalar"))
    if value.ndim + 1 == len(port.shape or ()):
        value, story = value[np.newaxis], (*story, "batch axis added")
    if fits(value.shape, port):
        return Fitted(value, story)
    if value.ndim == 4:
        for source, target, words in ((3, 1, "channels moved first"), (1, 3, "channels moved last")):
            moved = np.moveaxis(value, source, target)
            if value.shape[source] <= _MOST_CHANNELS < value.shape[2] and fits(moved.shape, port):
                return Fitted(np.ascontiguousarray(moved), (*story, words))
    return None

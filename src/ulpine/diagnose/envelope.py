"""The allowance of a whole graph, found by rerunning the reference under noise of the size of each node's allowance."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np

from ulpine.diagnose.arithmetic import Arithmetic, is_small_whole, store_error
from ulpine.diagnose.ruling import Comparison, Ruling, pairs, passes
from ulpine.diagnose.window import shifted
from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Piece, static_names, upstream
from ulpine.graph.evaluate import Step, Typed, declared_step, evaluate, stored
from ulpine.numerics.compare import distance, finite_part, pooled
from ulpine.numerics.formats import BFLOAT16, FLOAT32, Array, DType, format_of, is_float
from ulpine.ops import compute
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Result, Value

# Noise comes in pairs of opposite sign, so that a value near a step (Floor, a quantiser) crosses it in one of the two.
_PAIRS = 6
# Noise of up to twice the allowance crosses every step that a right backend can.
_NOISE = 2.0
# The bound is this many times the largest deviation seen at an element, or at least so many pooled deviations. Both
# must hold where the model is chaotic (quantised, say) and noise gives deviations no larger than a right backend's.
_OWN, _POOLED = 3.0, 8.0
# In bf16 that bound is a quarter of the signal. So where this few nodes leave no room for chaos, the root mean square
# error of at least so many elements is held to a multiple of the noise's, which already exceeds every allowance.
_SHORT, _BULK, _SPREAD = 4, 64, 2.0
# After two pairs, more of them widen the bound by a few times at most; an excess like this in many elements is final.
_HOPELESS, _MANY = 30.0, 8
# Tensors this small that come from shapes and constants steer the graph (sizes, scales): they get the declared type.
_STEERING = 16
_ZERO = 4 * FLOAT32.tiny  # the allowance of an exact zero, which stays one
# These make whole numbers of whole numbers, on any backend.
_RING = frozenset({"Add", "Sub", "Mul", "Sum", "Neg", "ReduceSum", "CumSum", "MatMul", "Range"})


def steers(call: Call, result: Result, static: frozenset[str]) -> bool:
    value = result.value
    return isinstance(value, np.ndarray) and value.size <= _STEERING and call.node.writes[0] in static


def keep(call: Call, result: Result, static: frozenset[str]) -> Typed:
    """A result as the float64 run of a whole model keeps it."""
    return (stored(result.value, result.dtype) if steers(call, result, static) else result.value), result.dtype


class Envelope:
    """How far from float64 a right backend's outputs can be. Reruns are made only as they are needed."""

    def __init__(self, piece: Piece, arithmetic: Arithmetic, seed: int = 0) -> None:
        self._piece = piece
        self._arithmetic = arithmetic
        self._seed = seed
        self._static = static_names(piece.graph)
        self._dtypes: dict[str, DType | None] = {}
        self._steps: set[Node] = set()
        self._reruns: list[Mapping[str, Value]] = []

    @property
    def has_steps(self) -> bool:
        """Whether some node can turn a rounding error into a jump. It is known once `exact` is."""
        return bool(self._steps)

    @cached_property
    def exact(self) -> Mapping[str, Value]:
        def step(call: Call) -> list[Typed]:
            results = compute(call)
            kept = [keep(call, result, self._static) for result in results]
            if _is_step(call, results):
                self._steps.add(call.node)
            self._dtypes.update(zip(call.node.outputs, (dtype for _, dtype in kept), strict=False))
            return kept

        return evaluate(self._piece.graph, self._piece.feed, step)

    def rule(self, got: Mapping[str, Value]) -> Ruling:
        """Compares the outputs in `got` with float64, adding reruns until they are explained or cannot be."""
        for count in range(_PAIRS + 1):
            ruling = self._rule(got, self.reruns(count))
            if passes(ruling):
                return ruling
            if count == 1 and (part := self._behind({c.name for c in ruling if not c.passes})):
                return [*(c for c in ruling if c.passes), *part.rule(got)]
            if count >= 2 and any(map(_is_hopeless, ruling)):
                break
        if not any(self._reruns):
            raise NoReferenceError("rounding alone can derail this graph, so its outputs have no bound")
        # Noise does not show what overflow and underflow in the declared types do.
        return self._rule(got, [*self._reruns, self._declared])

    def widest(self) -> Ruling:
        """The exact outputs with the bounds that all reruns give, for judging where Ulpine is not."""
        return self._rule(self.exact, [*self.reruns(_PAIRS), self._declared])

    def reruns(self, count: int) -> list[Mapping[str, Value]]:
        """The outputs under `count` pairs of noise. A run that the noise derails (an index out of range) has none."""
        while len(self._reruns) < 2 * count:
            pair = len(self._reruns) // 2
            noises = [_Noise(np.random.default_rng([self._seed, pair]), sign, level=pair == 1) for sign in (1, -1)]
            with ThreadPoolExecutor(2) as pool:
                self._reruns += pool.map(self._rerun, [partial(self._noisy, noise=noise) for noise in noises])
        return self._reruns[: 2 * count]

    def _behind(self, names: set[str]) -> Envelope | None:
        """The envelope of just these outputs, if most of the graph can be left out of its reruns."""
        graph = self._piece.graph
        needed = upstream(graph, names)
        if not names <= self.exact.keys() or len(needed) > len(graph.nodes) // 2:
            return None
        nodes = tuple(node for node in graph.nodes if node in needed)
        outputs = tuple(port for port in graph.outputs if port.name in names)
        piece = Piece(replace(graph, nodes=nodes, outputs=outputs, source=None), self._piece.feed)
        return Envelope(piece, self._arithmetic, self._seed) if nodes else None

    @cached_property
    def _declared(self) -> Mapping[str, Value]:
        return self._rerun(declared_step)

    @np.errstate(all="ignore")
    def _rerun(self, step: Step) -> Mapping[str, Value]:
        try:
            return evaluate(self._piece.graph, self._piece.feed, step)
        except NoReferenceError:
            return {}

    def _rule(self, got: Mapping[str, Value], reruns: list[Mapping[str, Value]]) -> Ruling:
        ruling = []
        for output, exact in self.exact.items():
            samples = [{name: s for name, s, _ in pairs(output, rerun.get(output), exact)} for rerun in reruns]
            for name, mine, value in pairs(output, got.get(output), exact):
                dtype = self._dtypes.get(output)
                others = [sample[name] for sample in samples if name in sample]
                ruling.append(self._compare(name, mine, value, value.dtype if dtype is None else dtype, others))
        return ruling

    def _compare(self, name: str, got: Array, exact: Array, dtype: DType, samples: list[Array]) -> Comparison:
        if any(sample.shape != exact.shape for sample in samples):  # rounding decides even the shape
            return Comparison(name, got, got, dtype, lambda: np.inf)
        if got.shape != exact.shape:
            return Comparison(name, got, exact, dtype, lambda: 0.0)
        return Comparison(name, got, exact, dtype, partial(self._bound, name, got, exact, dtype, samples))

    def _bound(self, name: str, got: Array, exact: Array, dtype: DType, samples: list[Array]) -> Array:
        largest, squares, derailed = np.zeros(exact.shape), np.zeros(exact.shape), np.zeros(exact.shape, bool)
        for sample in samples:
            deviation = distance(sample, exact)
            derailed |= np.isinf(deviation)
            deviation = finite_part(deviation)
            largest = np.maximum(largest, deviation)
            with np.errstate(over="ignore"):
                squares += np.square(deviation) / len(samples)
        bound = _OWN * largest
        if is_float(dtype):
            if samples:
                bound = np.maximum(bound, _POOLED * pooled(squares, exact))
            bound = bound + self._last_rounding(got, exact, dtype)
            bound = np.where(derailed & ~np.isfinite(got), np.inf, bound)
            if samples and not derailed.any() and self._is_short_and_coarse(name, dtype):
                bound = _in_bulk(bound, got, exact, samples)
        if self.has_steps:
            bound = _with_strays(bound, distance(got, exact), largest)
        return np.asarray(bound)

    def _is_short_and_coarse(self, name: str, dtype: DType) -> bool:
        if BFLOAT16 not in (self._arithmetic.storage, format_of(dtype)):
            return False
        nodes = upstream(self._piece.graph, [name], stop=self._static)
        return 0 < len(nodes) <= _SHORT and not any(node in self._steps or node.has_bodies for node in nodes)

    def _last_rounding(self, got: Array, exact: Array, dtype: DType) -> Array:
        formats = {format_of(dtype), self._arithmetic.storage, format_of(got.dtype) if is_float(got.dtype) else None}
        errors = (store_error(exact, format) for format in formats if format)
        return np.asarray(reduce(np.maximum, errors) + FLOAT32.tiny)

    def _noisy(self, call: Call, noise: _Noise) -> list[Typed]:
        values = list(call.values)
        for index, name in enumerate(call.node.inputs):
            static = name in self._static
            if static and call.node.op == "Gather":  # few rows of a vast table count, and their reader blurs them
                continue
            blur = self._arithmetic.blur(call, index, static=static)
            if blur is not None and not (static and blur.size <= _STEERING):
                values[index] = noise.disturb(values[index], blur, scattered=True)
        call = replace(call, values=values)
        return list(self._disturbed(call, noise))

    def _disturbed(self, call: Call, noise: _Noise) -> Iterator[Typed]:
        for result in compute(call):
            if result.slack is None or steers(call, result, self._static) or _is_whole(call, result):
                yield keep(call, result, self._static)
            else:
                yield noise.disturb(result.value, self._arithmetic.fused_allowance(call, result)), result.dtype


@dataclass(frozen=True)
class _Noise:
    rng: np.random.Generator
    sign: float
    level: bool  # one draw for a whole tensor: an approximation's bias does not average out as scatter does

    def disturb(self, value: Array, bound: Array | float, *, scattered: bool = False) -> Array:
        shape = () if self.level and not scattered else value.shape
        draw = 2 * self.rng.random(shape, np.float32) - 1
        if not is_float(value.dtype):
            return shifted(value, self.sign * np.sign(draw) * np.minimum(bound, 2**31))
        size = bound if np.min(bound, initial=1) > _ZERO else np.where(np.asarray(bound) > _ZERO, bound, 0)
        draw += np.copysign(np.float32(1), draw)
        draw *= self.sign * _NOISE / 2
        moved = shifted(value, size * draw)
        if value.size and value.min() >= 0:  # a probability or a sum of squares keeps its sign, whatever its error
            return np.asarray(np.maximum(moved, value * FLOAT32.u))
        return moved


def _is_step(call: Call, results: list[Result]) -> bool:
    """Whether a node can turn a rounding error into a jump."""
    if call.node.op in ("Floor", "Ceil", "Round", "Sign", "Hardmax"):
        return True
    from_floats = any(dtype is not None and is_float(dtype) for dtype in call.dtypes) and call.node.op != "Shape"
    return from_floats and any(result.dtype is not None and not is_float(result.dtype) for result in results)


def _with_strays(bound: Array, gap: Array, seen: Array) -> Array:
    """The bound, widened at the elements beyond it if noise made at least as many deviations of their size elsewhere.

    One flip sets off others further on, and which ones depends on every earlier flip. No rerun can foretell the places.
    """
    strays = gap > bound
    sizes = np.sort(gap[strays])
    if sizes.size and np.all(sizes <= _OWN * np.sort(seen, axis=None)[-sizes.size :]):
        return np.where(strays, gap, bound)
    return bound


def _in_bulk(bound: Array, got: Array, exact: Array, samples: list[Array]) -> Array:
    """The bound, narrowed if the tensor as a whole is further off than under any noise, though no one element is."""

    def spread(deviation: Array) -> float:
        return float(np.sqrt(np.mean(np.square(finite_part(deviation)))))

    if got.size < _BULK:
        return bound
    usual = _SPREAD * max(spread(distance(sample, exact)) for sample in samples) + spread(store_error(exact, BFLOAT16))
    return np.minimum(bound, usual) if spread(distance(got, exact)) > usual else bound


def _is_whole(call: Call, result: Result) -> bool:
    return call.node.op in _RING and all(is_small_whole(v) for v in (result.value, *call.values) if v is not None)


def _is_hopeless(comparison: Comparison) -> bool:
    return comparison.misshapen or int(np.count_nonzero(comparison.shares > _HOPELESS)) >= _MANY

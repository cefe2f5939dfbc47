"""The probes. Operands come from the buffer, so that the compiler cannot fold what the driver is to compute."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ulpine.numerics.formats import Array

_FLOAT32 = np.finfo(np.float32)
_LANES = 64
_GROUPS = 64


@dataclass(frozen=True)
class Probe:
    """A kernel that works in place on `data`. Without `expected` it only observes, and any outcome is allowed."""

    name: str
    body: str
    data: Array
    describe: Callable[[Array], str]
    expected: Array | None = None
    allowance: Array | float = 0.0
    lanes: int = 1
    workgroups: int = 1
    element: str = "f32"
    globals: str = ""
    features: tuple[str, ...] = ()

    @property
    def source(self) -> str:
        builtins = ["@builtin(global_invocation_id) id: vec3u", "@builtin(local_invocation_index) lane: u32"]
        builtins += ["@builtin(subgroup_size) width: u32"] if "subgroup" in self.features else []
        return (
            f"@group(0) @binding(0) var<storage, read_write> data: array<{self.element}>;\n{self.globals}\n"
            f"@compute @workgroup_size({self.lanes})\nfn main({', '.join(builtins)}) {{\n"
            f"{textwrap.indent(textwrap.dedent(self.body).strip(), '    ')}\n}}\n"
        )

    def misses(self, got: Array) -> int:
        """How many elements are further from the expected ones than WGSL allows."""
        return 0 if self.expected is None else int(np.sum(~(np.abs(got - self.expected) <= self.allowance)))


def probes() -> list[Probe]:
    return [*_out_of_range(), *_floats(), *_functions(), *_cooperation()]


def _out_of_range() -> Iterator[Probe]:
    data = np.arange(100, 164, dtype=np.float32)

    def element(index: int) -> str:
        return "the last element" if index == data.size - 1 else f"element {index}"

    def read(got: Array) -> str:
        return f"gives {element(int(got[0] - data[0]))}" if got[0] in data else f"gives {got[0]:g}"

    def write(got: Array) -> str:
        hit = np.flatnonzero(got != data)
        return f"lands on {element(hit[0])}" if hit.size else "is dropped"

    yield Probe("a read past the end", "data[0] = data[u32(data[0])];", data, read)
    yield Probe("a write past the end", "data[u32(data[0])] = -1.0;", data, write)


def _floats() -> Iterator[Probe]:
    exact = {"-0x1.fffffep+127f": _FLOAT32.min, "0x1p-126f": _FLOAT32.tiny, "0.1f": 0.1, "2.3283064e-10f": 2.0**-32}
    wanted = np.array(list(exact.values()), np.float32)
    body = "\n".join(f"data[{index}] = {literal};" for index, literal in enumerate(exact))

    def spelled(got: Array) -> str:
        changed = [f"{text} becomes {a:.9g}" for text, a, b in zip(exact, got, wanted, strict=True) if a != b]
        return "; ".join(changed) or "exact"

    yield Probe("float literals", body, np.zeros_like(wanted), spelled, wanted.astype(np.float64))
    yield _observing("subnormal results", "a * b", 2.0**-126, 0.5, lambda y: "kept" if y else "flushed to zero")
    yield _observing("subnormal operands", "a * b", 2.0**-130, 2.0**30, lambda y: "kept" if y else "read as zero")
    yield _observing("NaN != NaN", "f32(a != a)", math.nan, 0, lambda y: "true" if y else "false: test NaN by its bits")
    yield _observing("max(NaN, 1)", "max(a, b)", math.nan, 1)
    yield _observing("(1e9 + 1) - 1e9", "(a + b) - a", 1e9, 1, lambda y: "1: sums are regrouped" if y else "0")
    yield _observing("pow(-2, 3)", "pow(a, b)", -2, 3)
    yield _observing("tanh(100)", "tanh(a)", 100, 0)


def _observing(name: str, formula: str, a: float, b: float, words: Callable[[float], str] = "{:g}".format) -> Probe:
    body = f"let a = data[0];\nlet b = data[1];\ndata[0] = {formula};"
    return Probe(name, body, np.array([a, b], np.float32), lambda got: words(float(got[0])))


def _functions() -> Iterator[Probe]:
    """Each limit is the one in the WGSL specification's table of accuracy, as (units in the last place, absolute)."""
    count = _LANES * _GROUPS
    wide, signed = np.geomspace(1e-20, 1e20, count), np.linspace(-20, 20, count)
    angles, near_one = np.linspace(-3.14, 3.14, count), np.geomspace(0.5, 2, count)
    yield _accuracy("1 / x", "1.0 / x", wide, np.reciprocal, 2.5)
    yield _accuracy("inverseSqrt", "inverseSqrt(x)", wide, lambda x: x**-0.5, 2)
    yield _accuracy("sqrt", "sqrt(x)", wide, np.sqrt, 2 * 2 + 2.5)  # as 1 / inverseSqrt, whose unit may count double
    yield _accuracy("exp", "exp(x)", signed, np.exp, 3 + 2 * np.abs(signed))
    yield _accuracy("log near 1", "log(x)", near_one, np.log, 0, 2.0**-21)
    yield _accuracy("log", "log(x)", np.geomspace(2.1, 1e30, count), np.log, 3)
    yield _accuracy("sin", "sin(x)", angles, np.sin, 0, 2.0**-11)
    yield _accuracy("cos", "cos(x)", angles, np.cos, 0, 2.0**-11)
    yield _accuracy("tanh", "tanh(x)", signed / 2, np.tanh, 0, 1e-5)


def _accuracy(
    name: str, formula: str, points: Array, function: Callable[[Array], Array], ulps: Array | float, absolute: float = 0
) -> Probe:
    data = points.astype(np.float32)
    exact = function(data.astype(np.float64))
    unit = np.spacing(np.abs(exact).astype(np.float32)).astype(np.float64)
    allowance = ulps * unit + absolute

    def describe(got: Array) -> str:
        error = np.abs(got - exact)
        size = f"{error.max():.1e}" if absolute else f"{np.max(error / unit):.1f} ULP"
        return f"{size}, {np.max(error / allowance):.0%} of the limit"

    body = f"let x = data[id.x];\ndata[id.x] = {formula};"
    return Probe(f"accuracy of {name}", body, data, describe, exact, allowance, _LANES, _GROUPS)


def _cooperation() -> Iterator[Probe]:
    lanes = 256
    values = np.arange(lanes * _GROUPS, dtype=np.float32)
    mirrored = values.reshape(_GROUPS, lanes)[:, ::-1].ravel() + 7
    exchange = f"""
        var value = data[id.x];
        for (var turn = 0; turn < 7; turn++) {{
            board[lane] = value + 1.0;
            workgroupBarrier();
            value = board[{lanes - 1} - lane];
            workgroupBarrier();
        }}
        data[id.x] = value;
    """
    yield Probe(
        "barriers",
        exchange,
        values,
        lambda got: f"{np.sum(got != mirrored)} of {got.size:,} exchanges lost",
        mirrored,
        lanes=lanes,
        workgroups=_GROUPS,
        globals=f"var<workgroup> board: array<f32, {lanes}>;\n",
    )
    counting = """
        if lane == 0 { atomicStore(&tally, 0u); }
        workgroupBarrier();
        atomicAdd(&tally, 1u);
        atomicAdd(&data[0], 1u);
        workgroupBarrier();
        if lane == 0 { atomicAdd(&data[1], atomicLoad(&tally)); }
    """
    total = np.full(2, values.size, np.float64)
    yield Probe(
        "atomics",
        counting,
        np.zeros(2, np.uint32),
        lambda got: f"{np.sum(total - got):.0f} of {total.sum():,.0f} updates lost",
        total,
        lanes=lanes,
        workgroups=_GROUPS,
        element="atomic<u32>",
        globals="var<workgroup> tally: atomic<u32>;\n",
    )
    yield Probe(
        "subgroup size",
        "data[lane] = f32(width);",
        np.zeros(lanes, np.float32),
        lambda got: f"{got[0]:g}",
        lanes=lanes,
        features=("subgroup",),
    )

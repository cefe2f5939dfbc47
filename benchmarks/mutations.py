"""Plants faults in the engine, one at a time, and counts those that the doctor finds and blames on the right operator.

    python -m benchmarks.mutations [PATTERN]

A fault is planted for one operator, so only the cases with that operator run, until the first alarm. That alarm must
name the operator, and its case must be sound without the fault. Exits 1 if under 95% are found, or if a mutation no
longer applies or changes no output.
"""

import re
import sys
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np

from benchmarks import planting
from benchmarks.planting import (
    attributes,
    cached_without,
    dispatches,
    fusing,
    ignoring,
    lowering,
    operands,
    python,
    wgsl,
)
from ulpine.checkup.faults import distinct_faults
from ulpine.checkup.suites import cases_of
from ulpine.checkup.trial import try_case
from ulpine.engine.ir.build import pointwise
from ulpine.engine.ir.index import lookup, unravel
from ulpine.engine.ir.scalar import apply
from ulpine.engine.ir.tensor import Procedure
from ulpine.engine.lowering import scatters
from ulpine.engine.lowering.movement import replaced
from ulpine.judge.options import Options

SUITES = ("layers", "operators", "random", "deep")  # the slowest last
NEEDED = 0.95
OPTIONS = Options(repeat=2)

_FLOAT = r"(?<![\w.])(?<!p[-+])\d+\.?\d*(e[-+]?\d+)?f\b"
_BARRIER = r"workgroupBarrier\(\);"
_HALF = "enable f16"


def decimals(count):
    return wgsl(_FLOAT, lambda literal: f"{float(literal[0][:-1]):.{count}f}f")


def racing(op, rule):
    """A thread for each update, which reads, adds and stores with no atomic operation."""

    def combined(data, axis, places, updates, how):
        def body(thread):
            point = unravel(thread.number, updates.shape)
            target = replaced(point, axis, lookup(places.at(point), data.shape[axis]))
            thread.store(target, scatters._COMBINE[how](thread.load(target), updates.at(point)))

        return Procedure(data.shape, data.dtype, updates.size, body, (places, updates), data)

    with mock.patch.object(scatters, "_combined", combined):
        return rule(op)


def fast_tanh(x):
    power = apply("exp({})", x * 2)
    return (power - 1) / (power + 1)


def fast_gelu(op, rule):
    if op.attr("approximate") != "tanh":
        return rule(op)
    return pointwise(lambda x: x * 0.5 * (fast_tanh((x + x * x * x * 0.044715) * 0.7978845608) + 1), op[0])


def pad_into_window(graph, pad, pool):
    margins = graph.weights[pad.inputs[1]].tolist()
    return [replace(pool, inputs=pad.inputs[:1], attrs={**pool.attrs, "pads": margins[2:4] + margins[6:]})]


def activation_last(graph, relu, add):
    first = replace(add, inputs=(relu.inputs[0], add.inputs[1]), outputs=relu.outputs)
    return [first, replace(relu, inputs=relu.outputs, outputs=add.outputs)]


def transposes_cancel(graph, first, second):
    return [replace(second, op="Identity", inputs=first.inputs, attrs={})]


def swapped_pads(attrs):
    pads = attrs.get("pads")
    return attrs | {"pads": pads[len(pads) // 2 :] + pads[: len(pads) // 2]} if pads else attrs


def lower_as_upper(attrs):
    return attrs | {"auto_pad": "SAME_UPPER"} if attrs.get("auto_pad") == "SAME_LOWER" else attrs


without_last_workgroup = dispatches(lambda d: replace(d, workgroups=(max(d.workgroups[0] - 1, 1), d.workgroups[1])))
whole_workgroups = wgsl(r"item >= (\S+)\)", r"item >= select(\1, \1 / 128u * 128u, \1 > 128u))")
flat_grid = wgsl(r"id\.x \+ id\.y \* [^;]+;", "id.x;")
by_cancellation = python(
    "lowering.norms:standardised",
    "mean(squares(deviations), axes)",
    "pointwise(lambda a, b: a - b * b, mean(squares(x), axes), centre)",
)
half_sums = r"(total\d+) = (v\d+);", r"\1 = quantizeToF16(\2);"
half_products = r"(sum\w+) = (fma\(.*\));", r"\1 = quantizeToF16(\2);"

# The kind of fault, the operator, what is planted, and how.
MUTATIONS = [
    ("partial last tile", "MatMul", "the last workgroup is not launched", without_last_workgroup),
    ("partial last tile", "Add", "only whole workgroups run", whole_workgroups),
    (
        "partial last tile",
        "Conv",
        "the last step of the depth is lost",
        wgsl(r"step < ([^;]+);", r"step < max(\1, 2u) - 1u;"),
    ),
    (
        "partial last tile",
        "ReduceSum",
        "the tail is not masked",
        wgsl(r"select\(from_bits\(0x0+u\), (v\d+), v\d+\)", r"\1", "rows"),
    ),
    ("partial last tile", "Softmax", "the last turn is lost", wgsl(r"turn < ([^;]+);", r"turn < \1 - 1u;")),
    ("strided input", "MatMul", "a view is read as contiguous", operands(planting.as_contiguous)),
    ("strided input", "MaxPool", "a view is read as contiguous", operands(planting.as_contiguous)),
    ("strided input", "Mul", "ranks broadcast from the left", operands(planting.left_aligned)),
    ("65,535 workgroups", "Transpose", "the grid's second dimension is ignored", flat_grid),
    ("65,535 workgroups", "MatMul", "the grid's second dimension is ignored", flat_grid),
    (
        "index overflow",
        "Transpose",
        "positions pass through float32",
        wgsl(r"let item = (\w+);", r"let item = u32(f32(\1));"),
    ),
    (
        "index overflow",
        "Resize",
        "a product of positions wraps",
        wgsl(r"let item = (\w+);", r"let item = \1 * 262144u / 262144u;"),
    ),
    ("write past the end", "AveragePool", "no guard, and writes are clamped", dispatches(planting.unguarded)),
    ("write past the end", "Relu", "no guard, and writes are clamped", dispatches(planting.unguarded)),
    ("missing barrier", "ReduceSum", "no barriers", wgsl(_BARRIER, "")),
    ("missing barrier", "LayerNormalization", "no last barrier", wgsl(rf"(?s){_BARRIER}(?!.*{_BARRIER})", "")),
    ("subgroup size", "Softmax", "no barriers in teams of up to 32", wgsl(_BARRIER, "", "rows_(16|32)$")),
    (
        "subgroup size",
        "ReduceMax",
        "16 neighbours are taken to be in step",
        wgsl(rf"(?s)\A(.*?){_BARRIER}", r"\1", "rows_256"),
    ),
    ("lost update", "ScatterElements", "updates race", lowering(racing)),
    ("lost update", "ScatterND", "updates race", lowering(racing)),
    (
        "buffer reuse",
        "Add",
        "a buffer is freed at its first read",
        python(
            "buffers:assemble",
            "last_use[tensor] == turn",
            "not bindings[tensors.index(tensor)].writable and homes[tensor] not in free",
        ),
    ),
    (
        "output never written",
        "Sigmoid",
        "no workgroup is launched",
        dispatches(lambda d: replace(d, workgroups=(0, 1))),
    ),
    ("output never written", "Concat", "the last element is skipped", wgsl(r"item >= (\S+)\)", r"item + 1u >= \1)")),
    ("float16 overflow", "LayerNormalization", "sums are held in float16", wgsl(*half_sums, containing=_HALF)),
    (
        "float16 overflow",
        "GlobalAveragePool",
        "partial sums saturate",
        wgsl(r"(let v\d+ = )(v\d+ \+ v\d+);", r"\1min(\2, (\2) * 0.0f + 65504.0f);", containing=_HALF),
    ),
    ("float16 accumulator", "MatMul", "in float16 products", wgsl(*half_products, containing=_HALF)),
    ("float16 accumulator", "Conv", "in all products", wgsl(*half_products)),
    ("float16 accumulator", "ReduceMean", "in all sums", wgsl(*half_sums)),
    ("cancellation", "LayerNormalization", "the variance is E[x²] − E[x]²", by_cancellation),
    ("cancellation", "InstanceNormalization", "the variance is E[x²] − E[x]²", by_cancellation),
    ("fast tanh", "Tanh", "a quotient of exponentials", lowering(lambda op, _: pointwise(fast_tanh, op[0]))),
    ("fast tanh", "Gelu", "a quotient of exponentials", lowering(fast_gelu)),
    ("truncated constant", "Mul", "nine fixed decimals", decimals(9)),
    ("truncated constant", "RandomUniform", "nine fixed decimals", decimals(9)),
    ("truncated constant", "Selu", "three fixed decimals", decimals(3)),
    (
        "truncated constant",
        "MaxPool",
        "the start is printed out of range",
        wgsl(r"from_bits\(0xff800000u\)", "(-3.403e38f)"),
    ),
    ("cache key", "LeakyRelu", "float constants are left out", cached_without(_FLOAT)),
    ("cache key", "Conv", "the padding is left out", cached_without(r"(?s)fn main.*")),
    ("padding", "Conv", "the two ends are swapped", attributes(swapped_pads)),
    ("padding", "MaxPool", "padding counts as zero", wgsl(r"from_bits\(0xff800000u\)", "0.0f")),
    ("padding", "Conv", "SAME_LOWER is SAME_UPPER", attributes(lower_as_upper)),
    ("ignored attribute", "AveragePool", "count_include_pad", ignoring("count_include_pad")),
    ("ignored attribute", "Gemm", "beta", ignoring("beta")),
    ("ignored attribute", "InstanceNormalization", "epsilon", ignoring("epsilon")),
    ("ignored attribute", "Resize", "coordinate_transformation_mode", ignoring("coordinate_transformation_mode")),
    ("ignored attribute", "Slice", "the axes", operands(lambda given: [*given[:3], None, *given[4:]])),
    ("wrong fusion", "MaxPool", "a Pad becomes its padding", fusing("Pad", pad_into_window)),
    ("wrong fusion", "Add", "a Relu moves behind it", fusing("Relu", activation_last)),
    ("wrong fusion", "Transpose", "any two cancel", fusing("Transpose", transposes_cancel)),
    ("random numbers", "RandomNormal", "the mean is 1% low", attributes(lambda a: a | {"mean": a["mean"] * 0.99})),
    ("random numbers", "Bernoulli", "all nodes share one stream", attributes(lambda a: a | {"seed": 1.0})),
]


def try_mutation(op, plant, cases):
    """What became of it, and the details."""
    backend = planting.InProcess()
    own = [(suite, case) for suite, case in cases if any(node.op == op for node in case.piece.graph.nodes)]
    for suite, case in own:
        with plant(op):
            outcome = try_case(suite, case, backend, OPTIONS)
        if not outcome.faults:
            continue
        if (healthy := try_case(suite, case, backend, OPTIONS)).status != "sound":
            return "BROKEN", f"{case.name} is {healthy.status} without the mutation too"
        if outcome.status == "undecided":
            return "BROKEN", f"{case.name}: {outcome.faults[0].cause}"
        named = {name for same in distinct_faults([outcome]) for name in same[0].operators}
        words = f"{outcome.status} at {'+'.join(sorted(named))} in {suite}/{case.name}"
        return "found" if op in named else "MISNAMED", words
    if any(changes_outputs(backend, case.piece, plant, op) for _, case in own):
        return "MISSED", f"in {len(own)} cases"
    return "BROKEN", f"it changes no output in {len(own)} cases"


def changes_outputs(backend, piece, plant, op):
    (healthy,) = backend.run(piece.graph, piece.feed).outputs
    with plant(op):
        (mutant,) = backend.run(piece.graph, piece.feed).outputs
    return any(np.asarray(healthy[name]).tobytes() != np.asarray(mutant[name]).tobytes() for name in healthy)


def main(pattern=""):
    cases = [(suite, case) for suite in SUITES for case in cases_of(suite, 0)]
    print(planting.InProcess().identity().device)
    fates = Counter()
    for kind, op, what, plant in MUTATIONS:
        if re.search(pattern, title := f"{kind}, {op}: {what}"):
            try:
                fate, words = try_mutation(op, plant, cases)
            except planting.StaleError as error:
                fate, words = "BROKEN", str(error)
            fates[fate] += 1
            print(f"{fate:8} {title} -> {words}", flush=True)
    print(f"{fates['found']} of {fates.total()} found and named: {dict(fates)}")
    return 1 if fates["BROKEN"] or fates["found"] < NEEDED * max(fates.total(), 1) else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

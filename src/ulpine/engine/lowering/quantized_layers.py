"""ONNX Runtime's quantised operators: a float operator's own rule between two conversions, or an integer product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ulpine.engine.ir import build
from ulpine.engine.ir.build import pointwise
from ulpine.engine.ir.scalar import Scalar
from ulpine.engine.ir.tensor import FLOAT, Tensor
from ulpine.engine.lowering.products import matmul
from ulpine.engine.lowering.quantization import centred, code, dynamic_quantize_linear, integer_product, parameter
from ulpine.engine.lowering.rule import MICROSOFT, RULES, Op, rule
from ulpine.numerics.formats import DType
from ulpine.ops.quantized_layers import float_node


def _quantized(op: Op, x: Tensor, scale: int, dtype: DType) -> Tensor:
    """`scale` is the number of that operand. The zero point follows it."""
    parameters = parameter(op, scale), parameter(op, scale + 1)
    return pointwise(lambda value, step, zero: code(value / step, zero, dtype), x, *parameters, dtype=dtype)


def _layer(op: Op, inputs: Sequence[int], output: int) -> Tensor:
    """`inputs` are where the codes stand, each before its scale and zero point. `output` is where their scale does."""
    rank = op[inputs[0]].rank

    def real(index: int) -> Tensor:
        steps = centred(op[index], parameter(op, index + 2))
        x = pointwise(lambda value, scale: value.to("f32") * scale, steps, parameter(op, index + 1), dtype=FLOAT)
        return build.transpose(x, (0, rank - 1, *range(1, rank - 1))) if op.attr("channels_last") else x

    node = float_node(op.node)
    y = RULES["", node.op](replace(op, node=node, operands=list(map(real, inputs))))
    assert isinstance(y, Tensor)
    y = build.transpose(y, (0, *range(2, rank), 1)) if op.attr("channels_last") else y
    return _quantized(op, y, output, op[inputs[0]].dtype)


@rule("QLinearSoftmax", "QLinearSigmoid", "QLinearLeakyRelu", domain=MICROSOFT)
@rule("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def unary(op: Op) -> Tensor:
    return _layer(op, [0], 3)


@rule("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def binary(op: Op) -> Tensor:
    return _layer(op, [0, 3], 6)


@rule("QLinearConcat", domain=MICROSOFT)
def concat(op: Op) -> Tensor:
    return _layer(op, range(2, len(op.operands), 3), 0)


@rule("QGemm", domain=MICROSOFT)
def quantized_gemm(op: Op) -> Tensor:
    a, b = (build.transpose(op[i], (1, 0)) if op.attr(name) else op[i] for i, name in ((0, "transA"), (3, "transB")))
    left = centred(a, parameter(op, 2))
    product = matmul(left, centred(b, parameter(op, 5)), left.dtype)
    alpha: float = op.attr("alpha", 1.0)

    def formula(total: Scalar, bias: Scalar, first: Scalar, second: Scalar) -> Scalar:
        return (total + bias.to(total.kind)).to("f32") * (first * second * alpha)

    y = pointwise(formula, product, parameter(op, 6), parameter(op, 1), parameter(op, 4), dtype=FLOAT)
    return _quantized(op, y, 7, op[8].dtype) if op.optional(7) else y


@rule("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(op: Op) -> Tensor:
    def formula(total: Scalar, first: Scalar, second: Scalar, bias: Scalar) -> Scalar:
        return total.to("f32") * (first * second) + bias

    factors = (parameter(op, index) for index in (2, 3, 6))
    return pointwise(formula, integer_product(op, 0, 4, 1, 5), *factors, dtype=op[2].dtype)


@rule("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(op: Op) -> Tensor:
    codes, scale, zero = dynamic_quantize_linear(op)
    operands = [codes, op[1], scale, op[2], zero, op.optional(3), op.optional(4)]
    return matmul_integer_to_float(replace(op, operands=operands))

"""Matrix products."""

from __future__ import annotations

import string

from ulpine.ops.gradients.builder import Size, Var, product
from ulpine.ops.gradients.rule import EVERY, NoRuleError, Op, fitted, rule, unbroadcast


def flipped(x: Var, rank: int) -> Var:
    """Each matrix transposed."""
    return x.transpose([*range(rank - 2), rank - 1, rank - 2])


@rule("MatMul", left=0, right=1)
def mat_mul(op: Op) -> Var:
    a, b, g = op[0], op[1], op.g
    left = a.shape if a.rank > 1 else (1, *a.shape)
    right = b.shape if b.rank > 1 else (*b.shape, 1)
    batch = op.y.shape[: max(a.rank, b.rank, 2) - 2]
    if op.index == 1 and b.rank <= 2 < a.rank:  # one long product in place of a sum of many
        rows = product(left[:-1])
        return (flipped(a.reshape((rows, left[-1])), 2) @ g.reshape((rows, right[-1]))).reshape(b.shape)
    has_vector = min(a.rank, b.rank) == 1
    if has_vector:
        a, b, g = a.reshape(left), b.reshape(right), g.reshape((*batch, left[-2], right[-1]))
    whole, own = (flipped(a, len(left)) @ g, right) if op.index else (g @ flipped(b, len(right)), left)
    result = unbroadcast(whole, (*batch, *own[-2:]), own)
    return result.reshape(op.x.shape) if has_vector else result


@rule("Gemm", input=0, weight=1)
def gemm(op: Op) -> Var:
    if op[0].rank != 2 or op[1].rank != 2:
        raise NoRuleError("of more than two axes")
    turned = op.attr("transA", 0), op.attr("transB", 0)
    # Factors with whether each is transposed: g·Bᵀ for A, and Aᵀ·g for B.
    factors = [(op[0], 1 - turned[0]), (op.g, 0)] if op.index else [(op.g, 0), (op[1], 1 - turned[1])]
    if turned[op.index]:  # the operand is stored transposed, so its gradient must be too
        factors = [(factor, 1 - turn) for factor, turn in reversed(factors)]
    (first, turn_first), (second, turn_second) = factors
    return first.apply("Gemm", second, transA=turn_first, transB=turn_second, alpha=op.attr("alpha", 1.0))


@rule("Gemm", bias=2)
def gemm_bias(op: Op) -> Var:
    return fitted(op, op.g) * float(op.attr("beta", 1.0))


def _subscripts(op: Op) -> tuple[list[str], str]:
    """Those of each operand and of the output, with letters in place of any ellipsis."""
    equation = op.attr("equation").replace(" ", "")
    given, arrow, output = equation.partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    listed = given.split(",")
    covered = [op[index].rank - len(term.replace("...", "")) for index, term in enumerate(listed)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(covered)]
    spelt = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(listed, covered, strict=True)]
    return spelt, output.replace("...", spare)


@rule("Einsum", input=EVERY)
def einsum(op: Op) -> Var:
    listed, output = _subscripts(op)
    own = listed[op.index]
    if len(set(own)) < len(own):
        raise NoRuleError("that takes a diagonal")
    others = [index for index in range(len(listed)) if index != op.index]
    lengths: dict[str, Size] = {}
    for term, shape in (*((listed[index], op[index].shape) for index in others), (output, op.y.shape)):
        lengths |= {c: size for c, size in zip(term, shape, strict=True) if size != 1 or c not in lengths}
    equation = ",".join([output, *(listed[index] for index in others)]) + "->" + "".join(c for c in own if c in lengths)
    g = op.g.apply("Einsum", *(op[index] for index in others), equation=equation)
    found = [lengths.get(letter, 1) for letter in own]
    wide = [mine if size == 1 else size for size, mine in zip(found, op.x.shape, strict=True)]
    if found != wide or not set(own) <= set(lengths):  # axes that only this operand spans
        g = g.reshape(found).expand(wide)
    return unbroadcast(g, wide, op.x.shape)

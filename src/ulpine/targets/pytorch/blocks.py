"""Judging a large element-wise call a block at a time, which stays in the cache and can use every core."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from ulpine.judge.precision.arithmetic import Precision
from ulpine.judge.precision.proof import judge_node
from ulpine.judge.record import NodeCheck
from ulpine.ops.aten import schema
from ulpine.ops.aten.schema import Op
from ulpine.targets.pytorch.call import CallTarget
from ulpine.threads import CORES

_BLOCK = 2**18  # elements: enough to hide the interpreter's overhead
# Element-wise, though PyTorch does not tag them so.
_UNTAGGED = ("_to_copy", "copy", "fill", "zero", "zeros_like", "_fused_adam", "_fused_adamw", "_fused_sgd")


@cache
def _is_elementwise(op: Op) -> bool:
    name = schema.base_name(op).removeprefix("_foreach_")
    packet = getattr(torch.ops.aten, name, None) if op.namespace == "aten" else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name in _UNTAGGED or (any(torch.Tag.pointwise in one.tags for one in overloads) and not schema.may_draw(op))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES, "ulpine-audit")


def passed_in_blocks(target: CallTarget) -> NodeCheck | None:
    """None if the call is not of that kind, or if some block is not right in its declared types."""
    shape, size = target.got[0].shape, target.got[0].size
    if size <= _BLOCK or not _is_elementwise(target.invocation.op) or any(y.shape != shape for y in target.got):
        return None
    order = np.argsort([-stride for stride in target.got[0].strides], stable=True)
    operands, got = (
        [x.reshape(()) if x.size == 1 else np.broadcast_to(x, shape).transpose(order).reshape(-1) for x in arrays]
        for arrays in (target.operands, target.got)
    )
    call = target.call

    @np.errstate(all="ignore")
    def check(first: int) -> NodeCheck:
        some = slice(first, first + _BLOCK)
        part = replace(call, values=[x[some] if x.ndim else x for x in operands])
        judged = judge_node(part, [y[some] for y in got], call.node.inputs, Precision())
        return NodeCheck("failed") if judged.precision.kinds else NodeCheck.of(judged.comparisons)

    checks = list(_pool(os.getpid()).map(check, range(0, size, _BLOCK)))
    if any(one.outcome != "passed" for one in checks):
        return None
    worst = max(checks, key=lambda one: one.score or 0)
    sensitivity, wide = max(one.sensitivity for one in checks), sum(one.ill_conditioned for one in checks)
    return replace(worst, sensitivity=sensitivity, ill_conditioned=wide)

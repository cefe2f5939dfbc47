"""The draws of the dropout inside a fused attention, which its kernel does not hand out.

They depend on the random stream and the shapes alone. So the kernel is run again from the same state, on queries of
zero and on values that each show one key.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ulpine.errors import NoReferenceError
from ulpine.ops.aten import schema
from ulpine.ops.aten.interpreter import array_of, storage_of
from ulpine.ops.aten.invocation import Invocation
from ulpine.ops.aten.randomness import has_chance
from ulpine.ops.aten.schema import Op, Tensor
from ulpine.targets.pytorch.dispatch import Part
from ulpine.targets.pytorch.tensors import random_streams, random_streams_kept

_GRAIN = 2.0**-7  # FlashAttention holds the rate in eight bits


def _drops(op: Op, arguments: Mapping[str, Any]) -> bool:
    return bool(arguments.get("dropout_p")) and schema.base_name(op).startswith("_scaled_dot_product_")


class Dropouts:
    def __init__(self) -> None:
        self._rewind: Callable[[], None] = lambda: None
        self._kept: dict[int, tuple[Any, Tensor]] = {}  # by the storage of the result, which the gradient is given

    def expect(self, op: Op, arguments: Mapping[str, Any]) -> None:
        """To be called before the kernel runs."""
        if _drops(op, arguments):
            self._rewind = random_streams([arguments["query"].device])

    def with_draws(self, part: Part) -> Part:
        """The call with its draws as one more operand, where they can be found."""
        op = part.invocation.op
        if not _drops(op, part.invocation.arguments):
            return part
        arguments = part.invocation.bound(part.operands)
        if "out" not in arguments:
            self._kept = {key: entry for key, entry in self._kept.items() if not entry[0].expired()}
            address = StorageWeakRef(part.outputs[0].untyped_storage())
            self._kept[storage_of(part.outputs[0])] = address, self._draws(op, arguments)
        if (found := self._kept.get(storage_of(arguments.get("out", part.outputs[0])))) is None:
            return part
        known = {**arguments, "dropout_p": 0.0, "rate": arguments["dropout_p"], "kept": found[1]}
        invocation, operands = Invocation.of(op, known)
        invocation = replace(invocation, returned=part.invocation.returned, count=part.invocation.count)
        return replace(part, invocation=invocation, operands=operands, can_replay=False)

    def _draws(self, op: Op, arguments: Mapping[str, Any]) -> Tensor:
        query, value = arguments["query"], arguments["value"]
        keys, width = value.shape[-2:]
        blank = {"query": torch.zeros_like(query), "key": torch.zeros_like(arguments["key"])}
        if arguments.get("attn_bias") is not None:
            blank["attn_bias"] = _zeros_laid_out_like(arguments["attn_bias"])
        blocks = []
        with random_streams_kept([query.device]):
            for first in range(0, keys, width):
                shown = torch.zeros_like(value)
                shown[..., first:, :].diagonal(0, -2, -1).fill_(1)
                args, kwargs = schema.by_position(op, {**arguments, **blank, "value": shown})
                self._rewind()
                blocks.append((op(*args, **kwargs)[0] > 0).cpu())
        kept = torch.cat(blocks, -1)[..., :keys]
        seen = torch.ones(kept.shape[-2:], dtype=torch.bool).tril(0 if arguments.get("is_causal") else keys)
        if not has_chance(array_of(kept[..., seen]), 1 - arguments["dropout_p"], _GRAIN):
            raise NoReferenceError("its dropout does not seem to keep the share that it should")
        return kept


def _zeros_laid_out_like(x: Tensor) -> Tensor:
    """Kernels ask for a mask whose rows are aligned."""
    return x.new_zeros(x.untyped_storage().nbytes() // x.element_size()).as_strided(x.shape, x.stride())

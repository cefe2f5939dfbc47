"""The nested tensors that `nn.TransformerEncoder` makes of a padded batch. Each sequence is a call of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ulpine.ops.aten import schema
from ulpine.ops.aten.invocation import Invocation
from ulpine.ops.aten.schema import Op, Tensor
from ulpine.targets.pytorch.dispatch import Part

_aten = torch.ops.aten


def is_by_sequence(op: Op, arguments: Mapping[str, Any]) -> bool:
    name = schema.base_name(op)
    if name == "_transformer_encoder_layer_fwd":
        return bool(arguments["src"].is_nested) and arguments.get("mask") is None
    return name == "_nested_tensor_from_mask" or (name == "to_padded_tensor" and arguments["self"].dim() == 3)


def sequence_parts(op: Op, arguments: Mapping[str, Any], returned: Tensor) -> Iterator[Part]:
    for at, y in enumerate(returned.unbind()):
        if "src" in arguments:
            yield _part(op, {**arguments, "src": arguments["src"].unbind()[at][None]}, y[None])
        elif "mask" in arguments:
            yield _part(_aten.clone.default, {"self": arguments["t"][at, : int(arguments["mask"][at].sum())]}, y)
        else:
            x = arguments["self"].unbind()[at]
            pad = [0, y.size(1) - x.size(1), 0, len(y) - len(x)]
            yield _part(_aten.constant_pad_nd.default, {"self": x, "pad": pad, "value": arguments["padding"]}, y)


def _part(op: Op, arguments: Mapping[str, Any], result: Tensor) -> Part:
    invocation, operands = Invocation.of(op, arguments)
    return Part(invocation.returning([result]), operands, [result], {}, can_replay=False)

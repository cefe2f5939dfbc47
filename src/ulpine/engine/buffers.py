"""Giving each stored tensor a buffer. One whose tensor has been read for the last time is handed on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ulpine.engine.ir.tensor import Constant, Input, Tensor
from ulpine.engine.plan import PADDING, Buffer, Dispatch, Plan, Target, Transfer, naming, packed_bits, stored_as
from ulpine.errors import BackendError


def assemble(
    work: Sequence[tuple[Dispatch, list[Tensor]]], outputs: Mapping[str, Tensor], faults: Sequence[str], target: Target
) -> Plan:
    """`work` lists each dispatch with the tensors of its first bindings."""
    last_use = {tensor: turn for turn, (_, tensors) in enumerate(work) for tensor in tensors}
    last_use.update(dict.fromkeys(outputs.values(), len(work)))
    buffers: list[Buffer] = []
    homes: dict[Tensor, int] = {}
    free: list[int] = []
    dispatches = []
    for turn, (dispatch, tensors) in enumerate(work):
        bindings = list(dispatch.bindings)
        for number, tensor in enumerate(tensors):
            if tensor not in homes:
                needed = _buffer_for(tensor, dispatch.nodes, target)
                homes[tensor] = _take(needed, buffers, free if bindings[number].writable else [])
            bindings[number] = replace(bindings[number], buffer=homes[tensor])
        free += [homes[tensor] for tensor in tensors if last_use[tensor] == turn and not isinstance(tensor, Constant)]
        dispatches.append(replace(dispatch, bindings=tuple(bindings)))

    def transfer(name: str, tensor: Tensor) -> Transfer:
        return Transfer(name, homes[tensor], tensor.shape, tensor.dtype, stored_as(tensor.dtype, target))

    inputs = tuple(transfer(tensor.name, tensor) for tensor in homes if isinstance(tensor, Input))
    delivered = tuple(transfer(*item) for item in outputs.items())
    return Plan(tuple(buffers), inputs, delivered, tuple(dispatches), tuple(faults))


def _buffer_for(tensor: Tensor, nodes: Sequence[str], target: Target) -> Buffer:
    stored = stored_as(tensor.dtype, target)
    contents, bits = (tensor.value, packed_bits(tensor.dtype, target)) if isinstance(tensor, Constant) else (None, 0)
    nbytes = -(-tensor.size * (bits or 8 * stored.itemsize) // (8 * PADDING)) * PADDING
    if nbytes > target.binding_bytes:
        raise BackendError(
            f"{naming(nodes)}: a tensor of shape {tensor.shape} takes {nbytes:,} bytes, "
            f"and this device binds at most {target.binding_bytes:,}"
        )
    return Buffer(nbytes, nodes[0], contents, stored, bits)


def _take(needed: Buffer, buffers: list[Buffer], free: list[int]) -> int:
    """The smallest free buffer that is large enough; failing that the largest, enlarged; failing that a new one."""
    if not free:
        buffers.append(needed)
        return len(buffers) - 1
    fitting = [index for index in free if buffers[index].nbytes >= needed.nbytes]
    index = (min if fitting else max)(fitting or free, key=lambda index: buffers[index].nbytes)
    free.remove(index)
    if not fitting:
        buffers[index] = needed
    return index

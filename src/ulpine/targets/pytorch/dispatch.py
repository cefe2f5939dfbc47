"""A dispatch mode that runs each aten call as it is, and shows it with its operands as they were before."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ulpine.ops.aten import schema
from ulpine.ops.aten.interpreter import array_of, storage_of
from ulpine.ops.aten.invocation import Invocation, parts_of, results_of
from ulpine.ops.aten.schema import Op, Tensor
from ulpine.targets.pytorch.call import CallTarget
from ulpine.targets.pytorch.tensors import copy_of, require_plain, tensors_in

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(frozen=True, eq=False)
class Part:
    """What one kernel of a call did."""

    invocation: Invocation
    operands: Sequence[Tensor]
    outputs: Sequence[Any]  # tensors, or a truth value
    before: Mapping[int, Any]  # by identity, copies of the operands that the call may have changed
    can_replay: bool = True

    def target(self) -> CallTarget:
        operands = [self.before[id(x)] if id(x) in self.before else array_of(x) for x in self.operands]
        got = [array_of(y) if isinstance(y, torch.Tensor) else np.asarray(y) for y in self.outputs]
        return CallTarget(
            self.invocation, operands, got, self.can_replay and self.invocation.op.namespace != "triton_kernel"
        )


class CallMode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or `torch.compile` would silently run its functions eagerly, and for good."""
        return True

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):
            return self.opaque(op, args, kwargs)
        # A subclass with a dispatch of its own turns the call into calls on plain tensors, which come back here.
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if _is_composite(op) and not any(x.is_nested for x in tensors_in(args)):  # as under `inference_mode`
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if not (op._schema.is_mutable and schema.base_name(op).startswith("_foreach_")):
            return self.handle(op, args, kwargs)
        # These leave it to the calls inside them to count a tensor's versions, which no call does below a mode.
        versions = [(x, x._version) for x in args[0] if not x.is_inference()]
        returned = self.handle(op, args, kwargs)
        torch.autograd.graph.increment_version([x for x, version in versions if x._version == version])
        return returned

    def handle(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def opaque(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs an operator that takes functions, such as `flex_attention`."""
        raise NotImplementedError


@cache
def _is_composite(op: Op) -> bool:
    """Whether it has no kernel of its own."""
    keys = ("CPU", "CUDA", "CompositeExplicitAutograd")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    is_known = torch._C._dispatch_has_kernel(op.name())
    return is_known and has(op.name(), _COMPOSITE) and not any(has(op.name(), key) for key in keys)


class Pending:
    """A call that is about to run. Raises `NoReferenceError` if its tensors cannot be read."""

    def __init__(self, op: Op, arguments: Mapping[str, Any]) -> None:
        tensors = tensors_in(*arguments.values())
        require_plain(tensors)
        written = tensors_in(*(arguments.get(name) for name in schema.writes_of(op, arguments)))
        changing = set(map(storage_of, written))
        self._op = op
        self._before = {id(x): copy_of(x) for x in tensors if storage_of(x) in changing}
        self._parts = [(*Invocation.of(op, own), select) for own, select in parts_of(op, arguments)]

    def parts(self, returned: Any) -> list[Part]:
        results, parts = results_of(self._op, returned), []
        require_plain(tensors_in(results))
        for pending, operands, select in self._parts:
            invocation = pending.returning(own := select(results))
            if invocation.dtypes:
                parts.append(Part(invocation, operands, invocation.outputs(own, operands), self._before))
        return parts


@cache
def computes(op: Op) -> bool:
    """Whether the operator gives values that can be right or wrong."""
    name = schema.base_name(op)
    gives = any("Tensor" in str(formal.type) for formal in op._schema.returns) or name == "equal"
    is_blank = op.namespace == "aten" and "empty" in name.split("_")
    return (gives or op._schema.is_mutable) and not (schema.is_view(op) or is_blank or op.namespace == "profiler")

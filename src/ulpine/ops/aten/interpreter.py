"""Runs code that is written in PyTorch on terms.

The code is handed tensors that hold nothing: each stands for a term. Views are taken of those stand-ins, which costs no
kernel. Every other operator is caught, and goes to its rule, to its formula or to PyTorch's decomposition of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import FLOAT32, Array
from ulpine.ops.aten import schema
from ulpine.ops.aten.layout import Layout
from ulpine.ops.aten.promotion import as_type, natural_type, operand_type, promoted
from ulpine.ops.aten.rule import FORMULAS, RULES, Rule, Updates, wide
from ulpine.ops.aten.schema import PLACEMENT, Op, Tensor, base_name, functional, listed, mapped
from ulpine.ops.term import Term, joined

_PRIMS: dict[str, Any] = {
    "convert_element_type": lambda x, dtype: x.to(dtype, copy=True),
    "clone": lambda x, **_: x.clone(),
}


def array_of(tensor: Tensor) -> Array:
    """A tensor's values. On the CPU they are not copied. `Tensor.numpy` would forbid resizing its storage for good."""
    dtype = schema.numpy_type(tensor.dtype)
    if tensor._is_zerotensor() or not tensor.numel():
        return np.zeros(tuple(tensor.shape), dtype)
    plain = tensor.detach().resolve_conj().resolve_neg().cpu()
    is_narrow = plain.dtype.is_floating_point and dtype.char not in "efd"
    return np.from_dlpack(plain.view(getattr(torch, f"int{8 * dtype.itemsize}")) if is_narrow else plain).view(dtype)


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def rule_of(op: Op) -> Rule | None:
    if op.namespace != "aten":
        return None
    pure = functional(op)
    names = f"{base_name(op)}.{pure._overloadname}", op.overloadpacket.__name__, base_name(op)
    return next((RULES[name] for name in names if name in RULES), None)


def inexact(value: float, error: float) -> Tensor:
    """For a formula: a number that a kernel has to within `error` roundings of float32, or of float64."""
    term = Term(np.asarray(value, np.float64), slack=lambda r: error * min(r.u, FLOAT32.u))
    return _get_current_dispatch_mode().outside(term, torch.float64)


class Interpreter(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.is_compound = False  # whether some formula was followed, which a kernel need not do step by step
        self._stored: dict[int, tuple[Term, Layout, Tensor]] = {}  # by storage
        self._open: list[Op] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        """Entering a mode would set flags that all threads share."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def stand_in(self, term: Term, dtype: Any) -> Tensor:
        tensor = torch.empty(np.shape(term.value), dtype=dtype, device="cpu")
        self._stored[storage_of(tensor)] = term, Layout.of(tensor), tensor
        return tensor

    def outside(self, term: Term, dtype: Any) -> Tensor:
        """A stand-in, for code that is being interpreted."""
        with torch._C._DisableTorchDispatch():
            return self.stand_in(term, dtype)

    def term(self, tensor: Tensor) -> Term:
        if storage_of(tensor) not in self._stored:  # a constant of the formula's own
            return Term(array_of(tensor))
        (term, whole, base), layout = self._stored[storage_of(tensor)], Layout.of(tensor)
        if tensor.dtype != base.dtype or tensor.is_conj() or tensor.is_neg():
            raise NoReferenceError("its formula reads a tensor as another type")
        return term if layout == whole else term.moved(lambda x: layout.read(whole.memory(np.asarray(x))))

    def write(self, tensor: Tensor, values: Tensor) -> Tensor:
        term = as_type(self.term(values), values.dtype, tensor.dtype)
        term = term if values.shape == tensor.shape else term.broadcast(tensor.shape)
        if storage_of(tensor) not in self._stored:
            raise NoReferenceError("its formula writes to a tensor of its own")
        (old, whole, base), layout = self._stored[storage_of(tensor)], Layout.of(tensor)
        if layout != whole:
            term = joined([old, term], lambda parts: whole.read(layout.written(whole.memory(parts[0]), parts[1])))
        self._stored[storage_of(tensor)] = term, whole, base
        return tensor

    def __torch_dispatch__(self, op: Op, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.apply(op, schema.by_name(op, args, kwargs or {}))

    def apply(self, op: Op, arguments: Mapping[str, Any]) -> Any:
        name = base_name(op)
        if name in ("_local_scalar_dense", "item"):
            return wide(self.term(arguments["self"])).value.item()
        if self._open and schema.draws(op, arguments):
            raise NoReferenceError("the kernel does not hand out its draws")
        if outs := schema.outs_of(op):
            results = listed(self._pure(op, {k: v for k, v in arguments.items() if k not in outs}))
            targets = listed([arguments[out] for out in outs])
            for out, values in zip(targets, results, strict=False):
                self._write_out(out, values)
            return targets[0] if len(targets) == 1 else tuple(targets)
        if name in FORMULAS or not schema.is_in_place(op) or schema.is_view(op):
            return self._pure(op, arguments)
        return self.write(listed(arguments["self"])[0], listed(self._pure(op, arguments))[0])

    def _write_out(self, out: Tensor, values: Tensor) -> Tensor:
        if out.shape != values.shape:
            self._stored[storage_of(out)] = self.term(values), Layout.of(out.resize_(values.shape)), out
        return self.write(out, values)

    def _pure(self, op: Op, arguments: Mapping[str, Any]) -> Any:
        name, pure = base_name(op), functional(op)
        if name in FORMULAS:
            with self._following(op):
                return FORMULAS[name](**schema.defaults_of(op) | dict(arguments))
        if rule := rule_of(op):
            return self._primitive(rule, op, schema.defaults_of(op) | dict(arguments))
        args, kwargs = schema.by_position(op, arguments)
        if name.startswith("_foreach_"):
            with self.active():
                return _for_one_tensor(name.removeprefix("_foreach_"), args, kwargs)
        if op.namespace == "prims":
            with self.active():
                return _PRIMS.get(op.overloadpacket.__name__, op.impl_aten)(*args, **kwargs)
        is_composite = pure.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        if schema.is_view(op) and not is_composite:
            return op(*args, **kwargs)
        if schema.draws(op, arguments):
            raise NoReferenceError("its distribution is not known")
        if op.namespace != "aten" or pure in self._open or not (is_composite or pure in decomposition_table):
            raise NoReferenceError("it has no reference" if not self._open else f"its step {op} has no reference")
        with self._following(pure):
            return decomposition_table.get(pure, pure.decompose)(*args, **kwargs)

    @contextmanager
    def _following(self, op: Op) -> Iterator[None]:
        self.is_compound = True
        self._open.append(op)
        with self.active():
            yield
        self._open.pop()

    def follow(self, function: Any, op: Op, arguments: Mapping[str, Any]) -> Any:
        """Runs a reference that the user wrote."""
        args, kwargs = schema.by_position(op, arguments)
        with self._following(op), torch._C._EnableTorchFunction(), _InPyTorch():
            return function(*args, **kwargs)

    def _primitive(self, rule: Rule, op: Op, arguments: Mapping[str, Any]) -> Any:
        formals = [f for f in schema.formals(op) if f.name not in PLACEMENT and not f.is_out]
        args = [arguments[formal.name] for formal in formals if not formal.kwarg_only]
        kwargs = {formal.name: arguments[formal.name] for formal in formals if formal.kwarg_only}
        if kwargs.get("rounding_mode", "") is None:
            rule, kwargs = RULES["div"], {}
        tensors = [x for x in listed(args) if isinstance(x, torch.Tensor)]
        dtype = arguments.get("dtype") or arguments.get("out_dtype")
        read = (lambda x: wide(self.term(x))) if rule.typing == "wide" else self.term
        terms = mapped(args, torch.Tensor, read)
        if rule.typing in ("promoted", "float", "compared", "summed"):
            dtype = operand_type(rule.typing, args[rule.operands], dtype)
            for at in range(len(args))[rule.operands]:
                if terms[at] is not None:
                    source = getattr(args[at], "dtype", None)
                    terms[at] = promoted(terms[at], source, dtype, exactly=rule.typing == "compared")
            tensors = []
        elif rule.typing == "like":
            dtype = dtype or tensors[0].dtype
        found = rule.formula(*terms, **mapped(kwargs, torch.Tensor, read))
        if isinstance(found, Updates):
            for at, term in found.written.items():
                self.write(args[at], self.stand_in(term, args[at].dtype))
            found = list(found.results)

        def result(term: Term) -> Tensor:
            natural = natural_type(np.asarray(term.value), tensors[-1:] if base_name(op) == "copy" else tensors)
            if dtype is None or rule.typing == "compared":
                return self.stand_in(term, natural)
            return self.stand_in(as_type(term, natural if tensors else dtype, dtype), dtype)

        results = mapped(found, Term, result)
        return tuple(results) if isinstance(results, list) else results


def _for_one_tensor(name: str, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
    """A `_foreach` operator on lists of one tensor."""
    operands = [value[0] if isinstance(value, list) else value for value in args]
    if name in ("addcmul", "addcdiv"):
        kwargs = {"value": float(operands.pop())}
    elif name in ("norm", "powsum"):
        x, order, dtype = operands
        return torch.linalg.vector_norm(x, order, dtype=dtype) ** (1 if name == "norm" else order)
    return getattr(torch.ops.aten, name)(*operands, **kwargs)


class _InPyTorch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A stand-in holds no values, so code that takes them out of PyTorch would read rubbish."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in ("numpy", "tolist", "__array__", "data_ptr", "__dlpack__"):
            raise NoReferenceError(f"its reference calls {name}; write it with PyTorch's operators alone")
        return function(*args, **(kwargs or {}))

"""Running PyTorch code eagerly, to get its aten calls: as a program, and as a graph for the judge.

The program keeps views and mutations. The graph has none: each write gives its storage a new version, and a view is a
node that reads the current one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph, port_of, upstream
from ulpine.graph.evaluate import Typed, stored, typed
from ulpine.graph.model import Graph, Port
from ulpine.numerics.formats import Array, DType, is_float, widen
from ulpine.ops.aten import schema
from ulpine.ops.aten.interpreter import array_of, storage_of
from ulpine.ops.aten.invocation import DOMAIN, Invocation, node_of, results_of
from ulpine.ops.aten.layout import Layout
from ulpine.ops.aten.reference import reference
from ulpine.ops.aten.schema import Op, Tensor
from ulpine.ops.curves import library
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Record, Result
from ulpine.ops.traits import Trait
from ulpine.targets.pytorch.call import run
from ulpine.targets.pytorch.dispatch import CallMode, Part, Pending, computes
from ulpine.targets.pytorch.program import Program, Step
from ulpine.targets.pytorch.sites import Site, Sites
from ulpine.targets.pytorch.storages import from_parts, in_parts, parts_of, read, retyped, retyped_layout, written
from ulpine.targets.pytorch.tensors import Frozen, frozen, require_plain, tensors_in

# Every node depends on this input. The judge takes a small tensor that depends on none for a shape, and rounds it.
_START = "start"


@dataclass
class _Storage:
    version: str  # the tensor of the graph that holds its values
    layout: Layout  # in which that tensor lies
    dtype: Any
    address: Any  # a weak reference, which keeps the address from being reused
    variables: dict[tuple[Any, ...], str] = field(default_factory=dict)  # of the program


class Recorder(CallMode):
    def __init__(self, inputs: Sequence[Tensor], observe: Callable[[Part, Node, Site], None] | None = None) -> None:
        super().__init__()
        self.site = Site()  # whoever runs the code keeps this up to date
        self.sites: dict[Node, Site] = {}  # of the nodes that compute
        self.choices: dict[str, Typed] = {}  # the kernels' own results, where the reference may need them
        self.unknown: dict[Node, str] = {}  # without a reference, so that the eager kernel serves; and why
        self.pinned: dict[str, str] = {}  # tensors that no node computes, and the operator that gave them
        self._observe, self._gradient_sites = observe, Sites()
        self._nodes: list[Node] = []
        self._steps: list[Step] = []
        self._feed: dict[str, Array] = {_START: np.zeros((), bool)}
        self._inputs: dict[str, Frozen] = {}
        self._storages: dict[int, _Storage] = {}
        self._serials = count()
        self._foreign: set[int] = set()  # storages that the code came by on its own, which may be the program's
        self._admit(inputs)

    def _admit(self, tensors: Sequence[Tensor]) -> None:
        """Takes tensors as inputs. What the code can reach of a storage is no more than these cover."""
        for tensor, held in zip(tensors, frozen(tensors), strict=True):
            name, values = f"x{len(self._inputs)}", held.memory.values
            if storage_of(tensor) not in self._storages:
                self._feed[name] = values
                self._renew(tensor, name, Layout(values.shape, (1,), tensor.storage_offset() - held.layout.offset))
            self._inputs[name] = held
            self._storages[storage_of(tensor)].variables.setdefault(_form(tensor), name)

    def _renew(self, tensor: Tensor, version: str, layout: Layout) -> None:
        self._storages[storage_of(tensor)] = _Storage(
            version, layout, tensor.dtype, StorageWeakRef(tensor.untyped_storage())
        )

    def _storage(self, tensor: Tensor) -> _Storage:
        if storage_of(tensor) not in self._storages:
            self._admit([tensor])
            self._foreign.add(storage_of(tensor))
        storage = self._storages[storage_of(tensor)]
        return storage

    def value(self, tensor: Tensor) -> str:
        """The tensor of the graph that holds what this one holds now."""
        storage, layout = self._typed_as(tensor), Layout.of(tensor)
        name = storage.version
        if layout != storage.layout:
            name = self._move([name], partial(read, storage.layout, layout))
        if tensor.is_conj():
            name = self._move([name], np.conj)
        return self._move([name], np.negative) if tensor.is_neg() else name

    def judged(self, tensor: Tensor) -> str:
        """As `value`, but a complex tensor in its parts."""
        name = self.value(tensor)
        return self._move([name], parts_of, schema.numpy_type(tensor.dtype.to_real())) if tensor.is_complex() else name

    def _typed_as(self, tensor: Tensor) -> _Storage:
        """The tensor's storage, with a version that is of the tensor's type."""
        storage = self._storage(tensor)
        if storage.dtype != tensor.dtype:
            old, new = schema.numpy_type(storage.dtype), schema.numpy_type(tensor.dtype)
            storage.version = self._move([storage.version], partial(retyped, storage.layout, old, new), new)
            storage.layout, storage.dtype = retyped_layout(storage.layout, old, new), tensor.dtype
        return storage

    def _move(self, inputs: Sequence[str], move: Callable[..., Array], dtype: DType | None = None) -> str:
        def moved(call: Call) -> Result:
            return Result(np.asarray(move(*call.values)), dtype=dtype or call.dtypes[0])

        name = f"v{next(self._serials)}"
        self._nodes.append(
            node_of(name, inputs, [name], Record("view", DOMAIN, moved, None, False, None, Trait.MOVES), {})
        )
        return name

    def variable(self, tensor: Tensor) -> str:
        variables, layout = self._storage(tensor).variables, Layout.of(tensor)
        if _form(tensor) not in variables:  # its strides were changed in place
            op, place = torch.ops.aten.as_strided.default, (list(layout.shape), list(layout.strides), layout.offset)
            base = next(name for form, name in variables.items() if form[1:] == _form(tensor)[1:])
            name = variables[_form(tensor)] = f"y{next(self._serials)}"
            invocation, _ = Invocation.of(op, schema.by_name(op, (tensor, *place), {}))
            self._steps.append(Step(invocation, (base,), (name,), self.site))
        return variables[_form(tensor)]

    def opaque(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        returned = op(*args, **kwargs)
        given = torch.utils._pytree.tree_leaves((args, kwargs)) if "mutation" in op.name() else []
        for tensor in tensors_in(given, returned):
            self._pin(tensor, f"higher_order.{op.name()}")
        return returned

    def _pin(self, tensor: Tensor, op: str) -> None:
        self._storages.pop(storage_of(tensor), None)
        self._admit([tensor])
        self.pinned[self._storage(tensor).version] = op

    def handle(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments = schema.by_name(op, args, kwargs)
        node = torch._C._current_autograd_node()
        is_gradient = node is not None and self.site.is_gradient
        site = self._gradient_sites.of_gradient(node) if is_gradient else self._gradient_sites.noted(self.site)
        if torch.Tag.inplace_view in op.tags or not (
            op._schema.is_mutable or any("Tensor" in str(r.type) for r in op._schema.returns)
        ):
            return op(*args, **kwargs)
        require_plain(tensors_in(*arguments.values()))
        if op is torch.ops.aten.lift_fresh.default:  # what `torch.tensor` has just made
            self._admit(args)
        invocation, operands = Invocation.of(op, arguments)
        variables = tuple(map(self.variable, operands))
        if any(storage_of(operands[slot.index]) in self._foreign for slot in invocation.written):
            raise NoReferenceError("it writes to a tensor that is none of its inputs")
        values = {id(x): self.value(x) for x in operands} if computes(op) else {}
        pending = Pending(op, arguments) if computes(op) else None
        returned = op(*args, **kwargs)
        results = results_of(op, returned)
        for part in pending.parts(returned) if pending else ():
            self._add(part, [values[id(x)] for x in part.operands], site)
        names = tuple(self._named(y, op) if isinstance(y, torch.Tensor) else "_" for y in results)
        if not schema.is_view(op) or set(names) - {"_"}:
            self._steps.append(Step(invocation.returning(results), variables, names, site))
        return returned

    def _named(self, tensor: Tensor, op: Op) -> str:
        if storage_of(tensor) not in self._storages:  # nothing has written it yet
            name = f"v{next(self._serials)}"
            self._feed[name] = np.broadcast_to(np.zeros((), schema.numpy_type(tensor.dtype)), tuple(tensor.shape))
            self._renew(tensor, name, Layout.of(tensor))
        variables = self._storage(tensor).variables
        if _form(tensor) in variables and schema.base_name(op) != "expand":  # a compiler's patterns look for those
            return "_"
        variables[_form(tensor)] = f"y{next(self._serials)}"
        return variables[_form(tensor)]

    def _add(self, part: Part, inputs: Sequence[str], site: Site) -> None:
        invocation, names = part.invocation, [f"v{next(self._serials)}" for _ in part.outputs]
        node = invocation.node(
            names[0], inputs, names, lambda call: list(map(in_parts, self._reference(invocation, node, call)))
        )
        node = replace(node, captures=(_START,))
        self._nodes.append(node)
        self.sites[node] = site
        got = [array_of(y) for y in part.outputs]
        is_settled = len(got) == 1 and is_float(got[0].dtype) and not invocation.draws and "nearest" not in node.op
        if not is_settled or not np.isfinite(got[0]).all():
            self.choices.update((name, typed(parts_of(np.array(y)))) for name, y in zip(names, got, strict=True))
        for index, (name, tensor) in enumerate(zip(names, part.outputs, strict=True)):
            if tensor.is_complex():
                name = self._move([name], from_parts, schema.numpy_type(tensor.dtype))
            if index < len(invocation.returned):
                self._renew(tensor, name, Layout.of(tensor))
            else:
                self._write(tensor, name)
        if self._observe:
            self._observe(part, node, site)

    def _write(self, tensor: Tensor, name: str) -> None:
        if tensor.is_conj() or tensor.is_neg():
            raise NoReferenceError("it writes to a conjugate view")
        storage, layout = self._typed_as(tensor), Layout.of(tensor)
        if layout.size >= storage.layout.size and layout.is_dense:
            storage.version, storage.layout = name, layout
        else:
            storage.version = self._move([storage.version, name], partial(written, storage.layout, layout))

    def _reference(self, invocation: Invocation, node: Node, call: Call) -> list[Result]:
        try:
            return reference(invocation, call)
        except NoReferenceError as error:
            self.unknown.setdefault(node, str(error))
        if invocation.draws:
            return [Result(y, dtype=dtype) for y, dtype in map(self.choices.__getitem__, node.outputs)]
        try:
            outputs = run(invocation, [stored(*pair) for pair in zip(call.values, call.dtypes, strict=True)])
        except RuntimeError as error:
            raise NoReferenceError(str(error)) from error
        return [
            Result(widen(y), partial(library, y, widen(y)) if is_float(y.dtype) else None, dtype=y.dtype)
            for y in outputs
        ]

    def subgraph(self, names: Sequence[str]) -> Subgraph:
        """The nodes that lead to these tensors of the graph."""
        whole = Graph(tuple(self._nodes), (), tuple(map(Port, dict.fromkeys(names))), {}, {})
        needed = upstream(whole, names)
        read = {*names, *(name for node in needed for name in node.reads)}
        feed = {name: value for name, value in self._feed.items() if name in read}
        inputs = tuple(port_of(name, value) for name, value in feed.items())
        return Subgraph(
            replace(whole, nodes=tuple(node for node in self._nodes if node in needed), inputs=inputs), feed
        )

    def program(self, outputs: Sequence[Tensor]) -> Program:
        names = tuple(dict.fromkeys(map(self.variable, outputs)))
        return Program(dict(self._inputs), tuple(self._steps), names)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    """Tensors of one storage and one form are the same variable."""
    return Layout.of(tensor), tensor.dtype, tensor.is_conj(), tensor.is_neg()

"""One call of an operator without its tensors' values, and the node that stands for it before the judge."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import onnx
import torch

from ulpine.ops.aten import schema
from ulpine.ops.aten.layout import Layout
from ulpine.ops.aten.schema import Op, Tensor, base_name, listed, mapped
from ulpine.ops.node import Node
from ulpine.ops.record import Record, Reference
from ulpine.ops.traits import Trait

DOMAIN = "pytorch"
_PROTO = onnx.NodeProto()

# By operator, the two arguments that a sum of products multiplies. The judge expects them first.
_FACTORS = {
    **dict.fromkeys(("mm", "bmm", "_grouped_mm"), ("self", "mat2")),
    **dict.fromkeys(("baddbmm", "addbmm"), ("batch1", "batch2")),
    **dict.fromkeys(("addmm", "_addmm_activation"), ("mat1", "mat2")),
    **dict.fromkeys(("convolution", "_convolution"), ("input", "weight")),
    "convolution_backward": ("grad_output", "weight"),
}
_TRAITS = {
    Trait.STEP: "floor ceil round trunc sign sgn frac remainder fmod floor_divide threshold threshold_backward "
    "hardtanh_backward leaky_relu_backward hardswish_backward hardsigmoid_backward hardshrink "
    "hardshrink_backward softshrink_backward _prelu_kernel_backward",
    Trait.SELECTS: "argmax argmin sort topk max min kthvalue median max_pool2d_with_indices max_pool3d_with_indices",
    Trait.WHOLE: "add sub rsub mul neg sum cumsum",
    Trait.SHAPE: "zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full",
    Trait.BROADCASTS: "add sub mul div pow maximum minimum",
    Trait.CONVOLVES: "convolution _convolution convolution_backward",
    Trait.COMPOUND: "_scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward "
    "_native_multi_head_attention _transformer_encoder_layer_fwd mkldnn_rnn_layer mkldnn_rnn_layer_backward",
    Trait.BIAS: "convolution addmm baddbmm",
}
_TRAITS_OF: dict[str, Trait] = {}
for _trait, _names in _TRAITS.items():
    for _name in _names.split():
        _TRAITS_OF[_name] = _TRAITS_OF.get(_name, Trait(0)) | _trait


@dataclass(frozen=True)
class Slot:
    """A tensor among the arguments."""

    index: int  # among the node's operands
    name: str  # of the argument
    dtype: Any
    layout: Layout
    device: Any


@dataclass(frozen=True, eq=False)
class Invocation:
    """The node's outputs are what the call returns, and then the operands that it overwrites."""

    op: Op
    arguments: Mapping[str, Any]  # those that were given, with slots for tensors
    slots: tuple[Slot, ...]
    returned: tuple[tuple[int, Any], ...] = ()  # the position and the type of each result that there is
    count: int = 0  # of the results, with those that are no tensors

    @classmethod
    def of(cls, op: Op, arguments: Mapping[str, Any]) -> tuple[Invocation, list[Tensor]]:
        """With its operands."""
        first = _FACTORS.get(base_name(op), ())
        if first and arguments.get("output_mask", [True])[0] is False:
            first = ("grad_output", "input")
        slots, tensors = list[Slot](), list[Tensor]()

        def slot(name: str, tensor: Tensor) -> Slot:
            slots.append(Slot(len(slots), name, tensor.dtype, Layout.of(tensor), tensor.device))
            tensors.append(tensor)
            return slots[-1]

        names = dict.fromkeys((*first, *arguments))
        held = {name: mapped(arguments[name], torch.Tensor, partial(slot, name)) for name in names}
        return cls(op, held, tuple(slots)), tensors

    @cached_property
    def written(self) -> list[Slot]:
        names = schema.writes_of(self.op, self.arguments)
        return [slot for slot in self.slots if slot.name in names]

    @property
    def dtypes(self) -> list[Any]:
        """Of the outputs."""
        return [*(dtype for _, dtype in self.returned), *(slot.dtype for slot in self.written)]

    @property
    def has_products(self) -> bool:
        return base_name(self.op) in _FACTORS and any(self.arguments.get("output_mask", [True])[:2])

    @property
    def draws(self) -> bool:
        return schema.draws(self.op, self.arguments)

    def returning(self, results: Sequence[Any]) -> Invocation:
        present = [(at, x) for at, x in enumerate(results) if isinstance(x, torch.Tensor | bool)]
        return replace(
            self, count=len(results), returned=tuple((at, getattr(x, "dtype", torch.bool)) for at, x in present)
        )

    def bound(self, operands: Sequence[Any]) -> dict[str, Any]:
        """The arguments, with these in the slots."""
        return {name: mapped(value, Slot, lambda slot: operands[slot.index]) for name, value in self.arguments.items()}

    def outputs(self, results: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        returned = [results[at] if at < len(results) else None for at, _ in self.returned]
        return [*returned, *(operands[slot.index] for slot in self.written)]

    def node(self, label: str, inputs: Sequence[str], outputs: Sequence[str], reference: Reference) -> Node:
        """Its attributes are the settings that differ from their defaults."""
        defaults, tensors = schema.defaults_of(self.op), {slot.name for slot in self.slots}
        settings = self.arguments.keys() & defaults.keys() - tensors - schema.PLACEMENT
        attrs = {name: self.arguments[name] for name in sorted(settings) if self.arguments[name] != defaults[name]}
        traits = _TRAITS_OF.get(base_name(self.op), Trait(0))
        if (
            base_name(self.op) in ("add", "sub")
            and not attrs
            and [s.dtype.is_floating_point for s in self.slots] == [1, 1]
        ):
            traits |= Trait.ADDS
        if any(dtype.is_complex for dtype in self.dtypes):
            traits &= ~Trait.WHOLE
        if self.arguments.get("rounding_mode"):
            traits |= Trait.STEP
        random = (lambda _: True) if self.draws else None
        record = Record(schema.name_of(self.op), DOMAIN, reference, None, self.has_products, random, traits)
        return node_of(label, inputs, outputs, record, attrs)


def node_of(
    label: str, inputs: Sequence[str], outputs: Sequence[str], record: Record, attrs: Mapping[str, Any]
) -> Node:
    return Node(label, label, record.op, DOMAIN, 1, tuple(inputs), tuple(outputs), attrs, (), _PROTO, record)


def results_of(op: Op, returned: Any) -> list[Any]:
    """What a call returns, in one list. An operand that it overwrote and hands back is left out."""
    formals = op._schema.returns
    values = returned if len(formals) > 1 and isinstance(returned, list | tuple) else [returned]
    if not formals or all(formal.alias_info and formal.alias_info.is_write for formal in formals):
        return []
    return listed(values)


Select = Callable[[Sequence[Any]], Sequence[Any]]


def parts_of(op: Op, arguments: Mapping[str, Any]) -> list[tuple[Mapping[str, Any], Select]]:
    """A call as those of the kernels that it runs, each with how to find its results among the call's."""
    name = base_name(op)
    if name == "convolution_backward":
        masks = [[at == part for at in range(3)] for part in range(3) if arguments["output_mask"][part]]
        return [({**arguments, "output_mask": mask}, partial(_masked, mask)) for mask in masks]
    if not name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")):
        return [(arguments, list)]
    lists = {key for key, value in arguments.items() if isinstance(value, list | tuple) or key == "scalars"}
    parts = [slice(at, at + 1) for at in range(max(len(arguments[key]) for key in lists))]
    return [
        ({key: value[part] if key in lists else value for key, value in arguments.items()}, partial(_cut, part))
        for part in parts
    ]


def _masked(mask: Sequence[bool], results: Sequence[Any]) -> list[Any]:
    return [result if is_kept else None for result, is_kept in zip(results, mask, strict=True)]


def _cut(part: slice, results: Sequence[Any]) -> Sequence[Any]:
    return results[part]

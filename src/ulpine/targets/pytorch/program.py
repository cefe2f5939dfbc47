"""A list of aten calls with its inputs, as Python that needs only PyTorch."""

from __future__ import annotations

import inspect
import math
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from ulpine.ops.aten import schema
from ulpine.ops.aten.invocation import Invocation, Slot
from ulpine.ops.aten.schema import Op
from ulpine.targets.pytorch.sites import Site
from ulpine.targets.pytorch.tensors import Frozen


@dataclass(frozen=True, eq=False)
class Step:
    invocation: Invocation
    operands: tuple[str, ...]  # a variable for each slot
    results: tuple[str, ...]  # and for each thing that it returns; "_" for one that is no tensor
    site: Site

    @property
    def op(self) -> Op:
        return self.invocation.op

    def source(self) -> str:
        arguments = self.invocation.arguments
        defaults = schema.defaults_of(self.op)
        args, kwargs = schema.by_position(self.op, arguments)
        names = [formal.name for formal in schema.formals(self.op) if not formal.kwarg_only]
        while args and names[len(args) - 1] in defaults and args[-1] == defaults[names[len(args) - 1]]:
            args.pop()
        spelt = [*map(self._spelt, args), *(f"{name}={self._spelt(value)}" for name, value in kwargs.items())]
        call = f"torch.ops.{self.op}({', '.join(spelt)})"
        returns = self.op._schema.returns
        is_one = len(returns) == 1 and not isinstance(returns[0].type, torch.ListType)
        targets = ", ".join(self.results) + "," * (len(self.results) == 1 and not is_one)
        return f"{targets} = {call}" if self.results else call

    def with_open_sizes(self) -> Step:
        """With −1 where that means the same size, since a number would make a dynamic shape static."""
        name, arguments = schema.base_name(self.op), self.invocation.arguments
        if name not in ("view", "_unsafe_view", "expand") or not (sizes := list(arguments.get("size", ()))):
            return self
        if name == "expand":
            given = [None] * len(sizes) + list(self.invocation.slots[0].layout.shape)
            sizes = [-1 if size == own else size for size, own in zip(sizes, given[-len(sizes) :], strict=True)]
        elif min(sizes) > 0:
            sizes[sizes.index(max(sizes))] = -1
        return replace(self, invocation=replace(self.invocation, arguments={**arguments, "size": sizes}))

    def _spelt(self, value: Any) -> str:
        if isinstance(value, Slot):
            return self.operands[value.index]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._spelt, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, torch.device):
            return f'torch.device("{value}")'
        return "None" if isinstance(value, torch.Generator) else ascii(value)


@dataclass(frozen=True, eq=False)
class Program:
    inputs: Mapping[str, Frozen]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]

    def source(self) -> str:
        """It defines `program`, and the custom operators that this calls."""
        lines = [*(step.source() for step in self.steps), f"return [{', '.join(self.outputs)}]"]
        function = f"def program({', '.join(self.inputs)}):\n" + textwrap.indent("\n".join(lines), "    ")
        customs = dict.fromkeys(step.op for step in self.steps if step.op.namespace != "aten")
        return "\n\n\n".join([*(text for op in customs for text in _definition(op)), function])

    def function(self) -> Any:
        scope = {"torch": torch}
        exec(self.source().split("\n\n\n")[-1], scope)
        return scope["program"]

    def only(self, steps: Sequence[Step], values: Mapping[str, Frozen]) -> Program:
        """These steps. What the others computed for them becomes an input, from `values`."""
        made = [name for step in steps for name in step.results if name != "_"]
        read = dict.fromkeys(name for step in steps for name in step.operands)
        inputs = {name: self.inputs.get(name) or values[name] for name in read if name not in made}
        used = {name for step in self.steps for name in step.operands}
        outputs = [name for name in made if name in self.outputs or (name in used and name not in read)]
        return Program(inputs, tuple(steps), tuple(outputs))

    def leading_to(self, names: Collection[str]) -> Program:
        """Without the steps that these variables do not depend on."""
        storages: dict[str, object] = {name: one.memory for name, one in self.inputs.items()}
        for step in self.steps:
            storages |= {name: storages[step.operands[0]] if schema.is_view(step.op) else name for name in step.results}
        needed, kept = set(names), list[Step]()
        for step in reversed(self.steps):
            written = {storages[step.operands[slot.index]] for slot in step.invocation.written}
            if needed.intersection(step.results) or not written.isdisjoint(storages[name] for name in needed):
                kept.insert(0, step)
                needed.update(step.operands)
        inputs = {name: one for name, one in self.inputs.items() if name in needed}
        return replace(self, inputs=inputs, steps=tuple(kept), outputs=tuple(n for n in self.outputs if n in names))


def _definition(op: Op) -> Iterator[str]:
    """The source of an operator that was made with `torch.library.custom_op`, if it can be had."""
    defined = torch._library.custom_ops.OPDEFS.get(op._schema.name)
    for function in filter(None, (defined._init_fn, defined._abstract_fn) if defined else ()):
        with suppress(OSError, TypeError):
            yield textwrap.dedent(inspect.getsource(function)).strip()

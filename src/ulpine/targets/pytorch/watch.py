"""Watching a program: every eager call goes to the judge, and every call of a compiled region too."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ulpine.ops.aten import schema
from ulpine.ops.aten.schema import Op
from ulpine.targets.pytorch.adjoint import Adjoints
from ulpine.targets.pytorch.dispatch import CallMode, Part, Pending, computes
from ulpine.targets.pytorch.dropouts import Dropouts
from ulpine.targets.pytorch.eager import Eager
from ulpine.targets.pytorch.guard import contained
from ulpine.targets.pytorch.journal import Journal
from ulpine.targets.pytorch.nested import is_by_sequence, sequence_parts
from ulpine.targets.pytorch.nonfinite import NonFinite
from ulpine.targets.pytorch.sites import Sites, callers
from ulpine.targets.pytorch.tensors import tensors_in


class Watch(CallMode):
    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self.journal, self.sites = journal, Sites()
        self.eager, self.nonfinite = Eager(journal), NonFinite(journal)
        self._adjoints, self._dropouts = Adjoints(journal), Dropouts()
        self._process = os.getpid()
        self.is_on = True  # a backward pass restores the modes under which it began

    @property
    def is_watching(self) -> bool:
        """A data loader's forked workers inherit the mode."""
        return self.is_on and os.getpid() == self._process

    def opaque(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.is_watching:
            place = self.journal.place(f"higher_order.{op.name()}", self.sites.here())
            self.journal.unjudged([place], "the calls inside it cannot be seen")
        return op(*args, **kwargs)

    def handle(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self.is_watching or torch._guards.active_fake_mode():
            return op(*args, **kwargs)
        site, arguments = self.sites.here(), schema.by_name(op, args, kwargs)
        tensors = tensors_in(*arguments.values())
        if not computes(op) or any(x.is_meta for x in tensors) or str(arguments.get("device")) == "meta":
            returned = op(*args, **kwargs)
            if op is torch.ops.aten._local_scalar_dense.default and self.nonfinite.holds(args[0]):
                with contained(self.journal, [], "the first NaN"):
                    self.nonfinite.read_out(args[0])
            self.nonfinite.viewed(tensors_in(returned) if schema.is_view(op) else ())
            return returned
        place = self.journal.place(schema.name_of(op), site)
        parts: Callable[[Any], Iterable[Part]] = lambda _: ()  # noqa: E731
        with contained(self.journal, [place]):
            if op is torch.ops.aten.ones_like.default and self.nonfinite.holds(args[0]) and _starts_backward():
                self.nonfinite.reaches(args[0], "the loss")
            self._dropouts.expect(op, arguments)
            parts = (
                partial(sequence_parts, op, arguments)
                if is_by_sequence(op, arguments)
                else Pending(op, arguments).parts
            )
        returned = op(*args, **kwargs)
        self.journal.tally["eager call"] += 1
        with contained(self.journal, [place]):
            for part in map(self._dropouts.with_draws, parts(returned)):
                target = part.target()
                self.journal.devices.update(x.device for x in tensors_in(part.outputs))
                self.eager.judge(target, place)
                self.nonfinite.observe(target, part.operands, part.outputs, place, site.is_gradient)
                self._adjoints.test(part.invocation, place)
        return returned


def current_watch() -> Watch | None:
    modes = _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else ()
    return next((mode for mode in modes if isinstance(mode, Watch) and mode.is_watching), None)


def _starts_backward() -> bool:
    """Whether autograd is making the first gradient, a one that is shaped like the loss."""
    return any(frame.f_code is torch.autograd._make_grads.__code__ for frame in callers())

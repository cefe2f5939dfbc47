"""One audit, from its start to its result: which steps are watched, and what the way it ended means."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import _disable_current_modes

from ulpine.explain.words import count
from ulpine.judge.results import Finding, Result
from ulpine.targets.pytorch.custom import launches_caught
from ulpine.targets.pytorch.guard import contained
from ulpine.targets.pytorch.journal import Journal
from ulpine.targets.pytorch.regions import regions_caught
from ulpine.targets.pytorch.sites import callers
from ulpine.targets.pytorch.watch import Watch

_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__  # that which calls the hooks


class Session:
    """`steps` are optimiser steps; step N is all that follows step N − 1. Without them everything is watched."""

    def __init__(self, journal: Journal, steps: range | None, on_last_step: Callable[[], None] = lambda: None) -> None:
        self._journal, self._steps, self._on_last_step = journal, steps, on_last_step
        self._watch = Watch(journal)
        self._hooks = ExitStack()
        self._depth = torch._C._len_torch_dispatch_stack()  # the modes that the program enters later lie above
        self.taken = 0  # steps

    def start(self) -> None:
        np.empty(2**25 - 2**16, np.uint8)  # so that glibc reuses large blocks: see `judge.record`
        self._hooks.enter_context(regions_caught())
        self._hooks.enter_context(launches_caught())
        self._hooks.enter_context(register_optimizer_step_pre_hook(_untraced(self._before_step)))
        self._hooks.enter_context(register_optimizer_step_post_hook(_untraced(self._after_step)))
        self._watch.is_on = self._steps is None or not self._steps.start
        self._place_watch(True)

    def stop(self) -> None:
        self._pause()
        self._place_watch(False)
        self._hooks.close()

    def _place_watch(self, is_present: bool) -> None:
        """A step may be taken under modes of the program's own, which stay as they are."""
        modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())][::-1]
        modes = [mode for mode in modes if mode is not self._watch]
        modes[self._depth : self._depth] = [self._watch] * is_present
        for mode in modes:
            torch._C._push_on_torch_dispatch_stack(mode)

    def _pause(self) -> None:
        if self._watch.is_watching:
            self._watch.is_on = False
            with _disable_current_modes(), contained(self._journal, [], "the first NaN"):
                self._watch.nonfinite.finish()

    def _before_step(self, optimiser: Any, *_: Any) -> None:
        gradients = (x.grad for group in optimiser.param_groups for x in group["params"] if x.grad is not None)
        for gradient in filter(self._watch.nonfinite.holds, gradients if self._watch.is_on else ()):
            with _disable_current_modes(), contained(self._journal, [], "the first NaN"):
                self._watch.nonfinite.reaches(gradient, "a gradient")

    def _after_step(self, *_: Any) -> None:
        frames = callers()
        if sum(frame.f_code is _STEP for frame in frames) > 1:  # one optimiser wraps another
            return
        self.taken += 1
        if self._steps is None:
            return
        if self.taken == self._steps.start:
            self._watch.is_on = True
        elif self.taken == self._steps.stop:
            self._pause()
        # A backward pass and a compiled function restore the dispatcher's state as they end. There the mode stays.
        if torch._C._current_autograd_node() is None and all(f.f_code.co_name != "compile_wrapper" for f in frames):
            self._place_watch(self._watch.is_on)
        if self.taken == self._steps.stop:
            self._on_last_step()

    def result(self, *findings: Finding, steps_are_owed: bool, is_final: bool = True) -> Result:
        """With `steps_are_owed`, a program that took fewer steps than were asked for is no pass."""
        steps, more = self._steps or range(self.taken), list(findings)
        done = range(steps.start, min(steps.stop, self.taken))
        tried = [f"optimiser {_named(done)}"] if done else []
        if is_final and steps_are_owed and self.taken < steps.stop:
            why = (
                f"the program took {count(self.taken, 'optimiser step')}, so {_named(steps[len(done) :])} did not come"
            )
            more.append(Finding("undecided", "unchecked", (), why))
        result = self._journal.result(more, tried)
        if result.judged or result.findings or not is_final:
            return result
        return self._journal.result([Finding("undecided", "unchecked", (), "no operator of PyTorch ran")], tried)


def _named(steps: range) -> str:
    return f"step {steps.start}" if len(steps) == 1 else f"steps {steps.start} to {steps.stop - 1}"


def _untraced(hook: Callable[..., None]) -> Callable[..., None]:
    """Dynamo follows the hooks of a compiled step, and must not follow these."""
    return torch._dynamo.disable(hook)  # type: ignore[no-any-return]

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ulpine


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(parameters)

    def step(self):
        self.inner.step()


def test_an_optimiser_that_wraps_another_takes_one_step():
    x = torch.ones(3, requires_grad=True)
    optimiser = Wrapping([x])
    with ulpine.audit(steps="2:3") as audit:
        for step in range(4):
            (x - 9 * (step == 2)).log().sum().backward()
            optimiser.step()
    assert audit.report.verdict == "model-fault"


def compiled_optimiser(x):
    optimiser = torch.optim.Adam([x])
    x.square().sum().backward()
    torch.compile(lambda: optimiser.step(), backend="aot_eager")()
    return x.tolist(), optimiser.state[x]["step"].item()


def checkpointed_region(x):
    checkpoint(torch.compile(lambda x: x.sin().exp(), backend="aot_eager"), x, use_reentrant=False).sum().backward()
    torch.optim.SGD([x], foreach=True).step()
    return x.tolist(), x._version


def step_under_a_mode(x):
    with FlopCounterMode(display=False) as counter:
        (x[None] @ x[:, None]).backward()
        torch.optim.SGD([x]).step()
        x[None] @ x[:, None]
    return counter.get_total_flops()


def step_in_backward(x):
    optimiser = torch.optim.SGD([x])
    x.register_post_accumulate_grad_hook(lambda _: optimiser.step())
    x.exp().sum().backward()
    return x.tolist()


@pytest.mark.parametrize("program", [compiled_optimiser, checkpointed_region, step_under_a_mode, step_in_backward])
def test_the_program_is_left_alone(program):
    outcomes, audit = [], ulpine.audit(steps="0:1")
    for context in (contextlib.nullcontext(), audit):
        torch._dynamo.reset()
        with context:
            outcomes.append(program(torch.arange(4.0, requires_grad=True)))
    assert outcomes[0] == outcomes[1]
    assert (audit.report.verdict, _get_current_dispatch_mode_stack()) == ("sound", []), audit.report

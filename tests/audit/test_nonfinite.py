import math

import pytest
import torch

import ulpine


def findings(work):
    x = torch.tensor([[-1.0, 0.0, 2.0], [3.0, 90.0, 5.0]], requires_grad=True)
    with ulpine.audit() as audit:
        results = work(x)  # noqa: F841 (they outlive the audit)
    return audit.report.findings


@pytest.mark.parametrize(
    ("work", "op", "words"),
    [
        (lambda x: x.log().tanh().sum().backward(), "aten.log", "reaches the loss"),
        (lambda x: x.exp().mean().item(), "aten.exp", "overflows float32"),
        (lambda x: x.abs().sqrt().sum().backward(), "aten.div", "reaches a gradient"),
        (lambda x: x.masked_fill(x > -5, -math.inf).softmax(1).argmax(), "aten._softmax", "reaches a result"),
        (lambda x: (x.detach().half() * -1000).sum(1), "aten.mul", "overflows float16"),
        (lambda x: [row.tolist() for row in x.detach().sqrt()], "aten.sqrt", "reaches a result"),
        (lambda x: ((y := x.sqrt())[1].sum(), y.isnan(), y), "aten.sqrt", "reaches a result"),
        (lambda x: (x * 1e25).norm().backward(), "aten.linalg_vector_norm", "reaches the loss"),
        (lambda x: (x * torch.tensor([1, math.nan, 1])).sum().backward(), "aten.mul", "already holds NaN"),
    ],
)
def test_the_first_is_the_models_fault(work, op, words):
    (finding,) = findings(work)
    assert (finding.verdict, finding.places[0].op) == ("model-fault", op)
    assert words in " ".join((finding.cause, *finding.evidence))


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.masked_fill(x < 0, -math.inf).softmax(1).square().sum().backward(),
        lambda x: (x + (x > 0).float().log()).log_softmax(1),
        lambda x: torch.where((y := x.detach().log()).isfinite(), y, 0),
        lambda x: x.detach().sqrt()[1].clone(),
        lambda x: (x.detach().sqrt() > 1).sum(),
        lambda x: (1 / x.detach()).argmin(),
        lambda x: x.detach().exp().clamp(max=10),
    ],
)
def test_a_mask_or_one_that_is_taken_away_is_none(work):
    assert findings(work) == []


def test_loss_scaling_may_overflow():
    def work(x):
        scaler, optimiser = torch.amp.GradScaler("cpu", 2.0**30), torch.optim.SGD([x], 0.1)
        scaler.scale(x.half().sin().float().sum()).backward()
        scaler.step(optimiser)
        scaler.update()
        assert scaler.get_scale() == 2.0**29

    assert findings(work) == []

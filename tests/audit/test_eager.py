import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import ulpine

aten = torch.ops.aten


def audited(work, **options):
    with ulpine.audit(**options) as audit:
        work()
    return audit.report


def network():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32, 16), nn.LayerNorm(16), nn.GELU())


def train(model, optimiser, autocast=False):
    with torch.autocast("cpu", torch.bfloat16, autocast):
        loss = functional.cross_entropy(model(torch.randn(4, 3, 8, 8)), torch.tensor([1, 0, 3, 2]))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimiser.step()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings", "op"),
    [
        ("AdamW", {}, "aten.addcdiv_"),
        ("Adam", {"foreach": True, "amsgrad": True}, "aten._foreach_addcdiv_"),
        ("AdamW", {"fused": True}, "aten._fused_adamw_"),
        ("SGD", {"fused": True, "momentum": 0.9, "nesterov": True}, "aten._fused_sgd_"),
        ("Adagrad", {"fused": True}, "aten._fused_adagrad_"),
    ],
)
def test_a_healthy_step_is_sound(kind, settings, op, autocast):
    model = network()
    optimiser = getattr(torch.optim, kind)(model.parameters(), lr=0.01, **settings)
    (result,) = audited(lambda: train(model, optimiser, autocast)).results
    assert result.verdict == "sound", result.findings
    assert {op, "aten.convolution_backward"} <= {node.place.op for node in result.nodes}


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True),
        lambda: nn.LSTM(16, 8, 2, bidirectional=True),
        lambda: nn.GRU(16, 8),
        lambda: nn.Sequential(nn.ConvTranspose1d(6, 4, 3, 2), nn.GroupNorm(2, 4), nn.Upsample(50, mode="linear")),
    ],
)
def test_layers_are_sound_in_training_and_in_inference(layer):
    model, x = layer(), torch.randn(2, 6, 16)

    def work():
        y = model(x)
        (y[0] if isinstance(y, tuple) else y).square().sum().backward()
        with torch.inference_mode():
            model.eval()(x)

    report = audited(work)
    assert report.verdict == "sound", report


def test_the_program_is_left_alone(faulty):
    def run():
        torch.manual_seed(1)
        model = copy.deepcopy(network())
        train(model, torch.optim.AdamW(model.parameters()))
        buffer = torch.ones(2).add_(1).resize_(100)
        return [*model.state_dict().values(), buffer[:2], torch.rand(3)]

    with faulty(aten.bernoulli_.float, lambda op, x, p, **_: op(x, p / 2)):  # which the judge replays
        plain = run()
        with ulpine.audit() as audit:
            watched = run()
    assert all(map(torch.equal, plain, watched))
    assert [finding.places[0].op for finding in audit.report.findings] == ["aten.bernoulli_"]


def test_a_finding_names_the_module_and_the_line_of_the_forward_call(faulty):
    class Block(nn.Module):
        def forward(self, x):
            y = x.tanh()
            return y * 2

    model, x = nn.Sequential(nn.ReLU(), nn.Sequential(Block())), torch.randn(50, requires_grad=True)
    with faulty(aten.tanh_backward.default, lambda op, *args: op(*args) * 1.001):
        (finding,) = audited(lambda: model(x).sum().backward()).findings
    (place,) = finding.places
    assert (finding.verdict, place.op, place.module) == ("wrong", "aten.tanh_backward", "1.0")
    assert place.source.endswith(f"test_eager.py:{Block.forward.__code__.co_firstlineno + 1}")
    assert "factor of 1.001" in finding.cause


def test_a_fault_that_needs_the_strides_has_a_small_repro(faulty, tmp_path):
    x = torch.randn(300, 400)[:, ::2]
    with faulty(aten.exp.default, lambda op, x: op(x.as_strided(x.shape, (x.stride(0), 1)))):
        (finding,) = audited(lambda: (x.contiguous().exp(), x.exp()), out=tmp_path).findings
    assert "fails when run alone" in finding.evidence[-1]
    assert sum(path.stat().st_size for path in Path(finding.repro).iterdir()) < 50_000
    run = subprocess.run([sys.executable, Path(finding.repro, "repro.py")], capture_output=True, text=True)
    assert (run.returncode, run.stdout[:6]) == (0, "y0: 0 "), run.stderr  # there, the kernel is the real one


def test_one_wrong_element_of_a_large_tensor_shows(faulty):
    x = torch.randn(600, 1000).t()
    assert audited(lambda: x.lerp(x[0], 0.3)).verdict == "sound"
    with faulty(aten.neg.default, lambda op, x: op(x).index_put([torch.tensor(999), torch.tensor(598)], x[0, 0])):
        assert "at [999, 598]" in audited(x.neg).findings[0].cause


def test_a_result_of_a_narrower_type_is_no_pass(faulty):
    with faulty(aten.sin.default, lambda op, x: op(x).bfloat16()):
        assert audited(torch.randn(20).sin).exit_code == 1


def test_a_fault_that_does_not_recur_is_wrong_all_the_same(faulty):
    factors = iter([1.5])
    with faulty(aten.sin.default, lambda op, x: op(x) * next(factors, 1)):
        assert audited(lambda: torch.randn(20).sin()).verdict == "wrong"


def test_tf32_is_proved_and_can_be_allowed(faulty):
    def tf32(x):
        return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    a, b = torch.randn(20, 64), torch.randn(64, 30)
    with faulty(aten.mm.default, lambda op, a, b: op(tf32(a), tf32(b))):
        report, allowed = audited(lambda: (a @ b).softmax(0)), audited(lambda: a @ b, allow="tf32")
    assert [(f.verdict, f.kind, f.places[0].op) for f in report.findings] == [("imprecise", "tf32", "aten.mm")]
    assert (report.exit_code, allowed.exit_code) == (1, 0)


def test_a_gradient_has_to_be_the_transpose_of_the_forward_kernel(faulty):
    """Each kernel follows a reading that is right by itself."""
    x = torch.randn(1, 1, 40, 30, requires_grad=True)
    forward = aten.upsample_nearest2d.default
    with (
        faulty(forward, lambda op, x, size, *_: x[..., (torch.arange(80) / 2.02).long(), :].repeat_interleave(2, -1)),
        faulty(aten.upsample_nearest2d_backward.default, lambda op, *args: op(*args[:3])),
    ):
        (finding,) = audited(lambda: forward(x, [80, 60], 2.02, 2.0).sum().backward()).findings
    assert "not the transpose" in finding.cause


@torch.library.custom_op("ulpine_tests::halve", mutates_args=())
def halve(x: torch.Tensor, off: float) -> torch.Tensor:
    return x.exp() / 2 * (1 + off)


def test_a_custom_operator_is_unjudged_until_it_has_a_reference():
    x = torch.randn(30)
    (finding,) = audited(lambda: halve(x, 0)).findings
    assert (finding.verdict, finding.places[0].op) == ("undecided", "ulpine_tests.halve")
    ulpine.register_reference(halve, lambda x, off: torch.from_numpy(x.numpy()))
    assert "write it with PyTorch's operators" in audited(lambda: halve(x, 0)).findings[0].cause
    ulpine.register_reference(halve, lambda x, off: 0.5 * x.exp())
    assert [audited(lambda off=off: halve(x, off)).verdict for off in (0, 1e-4)] == ["sound", "wrong"]


def test_nothing_is_no_pass():
    assert audited(lambda: None).verdict == "undecided"
    assert audited(lambda: torch.ones(2).sum(), steps="0:1").verdict == "undecided"
    assert audited(lambda: torch.eye(3).to_sparse().sum()).verdict == "undecided"


def test_an_exception_goes_on_and_is_no_pass():
    with pytest.raises(ZeroDivisionError), ulpine.audit() as audit:
        torch.ones(2).sum().item() / 0
    assert audit.report.exit_code == 3

"""`ulpine.check` of a `torch.nn.Module`."""

from collections import namedtuple

import pytest
import torch
from torch import nn

import ulpine
from tests.support.backends import editing, faulty

Pair = namedtuple("Pair", "low high")
WRONG_TANH = faulty(lambda node, graph: node.op == "Tanh", editing(lambda y: y * 1.01))


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, extras, gain=1.0):
        x.mul_(gain)
        y = self.layer(x) + extras["shift"]
        return {"scores": y, "parts": [Pair(y.amin(1), y.argmax(1)), None], "again": y, "given": extras["shift"]}


class Misexported(nn.Module):
    """Its export differs from it, as after a wrong symbolic function."""

    def forward(self, x):
        return torch.tanh(x) * (1.001 if torch.onnx.is_in_onnx_export() else 1.0)


class Branching(nn.Module):
    def forward(self, x, unused):
        return x.exp() if x.sum().item() > 0 else x.neg()


def test_a_module_in_training_is_checked_in_evaluation_and_left_as_it_was(real):
    module = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Tanh()).train()
    module[0].eval()
    module(random(2, 2, 6, 6))
    state = {name: value.clone() for name, value in module.state_dict().items()}
    generator = torch.get_rng_state()

    (result,) = ulpine.check(module, inputs=random(2, 2, 6, 6), on=real("onnxruntime")).results

    assert (result.model, result.verdict, result.judged) == ("Sequential", "sound", len(result.nodes))
    assert 0 <= result.outputs[0].expected_max_abs < 1e-5
    assert any("training mode" in note for note in result.notes)
    assert [part.training for part in module] == [False, True, True, True]
    assert all(torch.equal(state[name], value) for name, value in module.state_dict().items())
    assert torch.equal(generator, torch.get_rng_state())


def test_nested_inputs_and_outputs_are_named_by_their_paths(real):
    x = random(2, 4)
    inputs = {"x": x, "extras": {"shift": random(3).numpy()}, "gain": 2.0}
    (result,) = ulpine.check(Nested().eval(), inputs=inputs, on=real("onnxruntime")).results
    assert result.verdict == "sound"
    names = ["output.scores", "output.parts.0.low", "output.parts.0.high", "output.again", "output.given"]
    assert [output.name for output in result.outputs] == names
    assert torch.equal(x, random(2, 4))


def test_complex_inputs_and_outputs_are_pairs_of_real_numbers():
    class Spectrum(nn.Module):
        def forward(self, x, gains):
            return torch.fft.rfft(x) * gains

    (result,) = ulpine.check(Spectrum(), inputs=(random(2, 4), torch.view_as_complex(random(3, 2))), on="numpy").results
    assert result.verdict == "sound"
    assert 0 <= result.outputs[0].expected_max_abs < 1e-5


def test_a_faulty_backend_is_wrong():
    report = ulpine.check(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), inputs=(random(5, 4),), on=WRONG_TANH)
    assert [(finding.verdict, finding.places[0].op) for finding in report.findings] == [("wrong", "Tanh")]


def test_a_faulty_export_is_the_models_fault_whatever_the_backend_does(real):
    healthy, both = ulpine.check(Misexported(), inputs=random(5, 8), on=[real("onnxruntime"), WRONG_TANH]).results
    assert [finding.verdict for finding in healthy.findings] == ["model-fault"]
    assert "export" in healthy.findings[0].cause
    assert [finding.verdict for finding in both.findings] == ["wrong", "model-fault"]


def test_the_older_exporter_stands_in_and_the_report_says_so(real, capfd):
    (result,) = ulpine.check(Branching(), inputs=[random(6).abs(), random(2)], on=real("onnxruntime")).results
    assert (result.verdict, [node.place.op for node in result.nodes]) == ("sound", ["Exp"])
    assert "dynamo=False" in result.notes[0]
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, torch.jit.script])
def test_a_module_that_resists_copying_or_wrapping_is_checked(real, wrap):
    module = wrap(nn.Linear(4, 3))
    assert ulpine.check(module, inputs=random(2, 4), on=real("onnxruntime")).verdict == "sound"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "without example inputs"),
        ({"inputs": "inputs.npz"}, "hold no tensor"),
        ({"inputs": random(2, 5)}, r"Linear fails on the CPU with these inputs \(mat1 and mat2"),
        ({"inputs": random(2, 4), "expected": random(2, 3)}, "its own outputs"),
    ],
)
def test_bad_arguments_get_one_sentence(real, arguments, words):
    with pytest.raises(ulpine.UsageError, match=words):
        ulpine.check(nn.Linear(4, 3), on=real("onnxruntime"), **arguments)


def test_a_half_precision_module_is_held_to_its_own_precision():
    module = nn.Sequential(nn.Linear(5, 70), nn.GELU(), nn.LayerNorm(70), nn.Linear(70, 9)).bfloat16()
    assert ulpine.check(module, inputs=random(6, 5).bfloat16(), on="numpy").verdict == "sound"


class Stage(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 6), middle, nn.Linear(6, 4)
        self.register_buffer("history", torch.zeros(6))

    def forward(self, x):
        return torch.tanh(self.last(self.middle(self, self.first(x)))) * 2


def pooled(_, t):
    return nn.functional.avg_pool2d(t, 2, divisor_override=3).repeat(1, 1, 2)


def scattered(_, t):
    index = torch.tensor([0, 1, 1, 2])[None, :, None].expand(2, 4, 6)
    return torch.zeros(2, 3, 6).scatter_reduce(1, index, t, "mean", include_self=False)


def remembering(module, t):
    return t + module.history.mul_(0.5).add_(t.mean((0, 1)))


def averaged(_, t):
    return t.sum(1) / int(t.shape[1])


def regrouped(_, t):
    return t.reshape(2, int(t.shape[1]), 6).relu()


OLDER = {"dynamo": False, "dynamic_shapes": {"x": {1: torch.export.Dim("length")}}}


@pytest.mark.parametrize(
    ("middle", "settings", "op", "words", "sample"),
    [
        (pooled, {}, "AveragePool", "at aten.avg_pool2d", "the example"),
        (scattered, {}, "ScatterElements", "at aten.scatter_reduce", "the example"),
        (remembering, {}, None, "freezes the buffer history", "a second call"),
        (averaged, OLDER, "Div", "at aten.div", "length = 9"),
    ],
)
def test_the_first_operator_at_which_an_export_departs_is_named_with_its_line(middle, settings, op, words, sample):
    (result,) = ulpine.check(Stage(middle), "numpy", inputs=random(2, 4, 6), **settings).results
    (finding,) = result.findings
    assert (finding.verdict, words in finding.cause, finding.sample) == ("model-fault", True, sample)
    assert finding.places[0].op == (op or finding.places[0].op)
    file, line = finding.places[0].source.rsplit(":", 1)
    assert file.endswith("test_modules.py")
    assert 0 < int(line) - middle.__code__.co_firstlineno <= 2
    assert "Against the module" in result.effect


def test_an_export_that_fails_at_another_size_is_the_models_fault():
    (finding,) = ulpine.check(Stage(regrouped), "numpy", inputs=random(2, 4, 6), **OLDER).findings
    assert (finding.verdict, finding.places[0].op) == ("model-fault", "Reshape")


def test_axes_that_go_together_are_resized_together_and_within_their_range():
    class Sum(nn.Module):
        def forward(self, x, y):
            return x + y[::2].sum(1, keepdim=True)

    rows = torch.export.Dim("rows", min=3, max=6)
    shapes = {"x": {0: rows}, "y": (2 * rows, torch.export.Dim.AUTO)}
    (result,) = ulpine.check(Sum(), "numpy", inputs=(random(4, 3), random(8, 5)), dynamic_shapes=shapes).results
    assert result.verdict == "sound"
    assert {"rows = 5", "rows = 3", "axis 1 of input.1 = 11"} <= {sample.name for sample in result.samples}


def test_autocast_and_compilation_are_not_passed_over():
    with torch.autocast("cpu"):
        mixed = ulpine.check(nn.Linear(4, 3), "numpy", inputs=random(2, 4), dynamo=False)
    compiled = ulpine.check(torch.compile(nn.Linear(4, 3)), "numpy", inputs=random(2, 4), dynamo=False)
    for (finding,) in (mixed.findings, compiled.findings):
        assert (finding.verdict, "ulpine audit" in finding.cause) == ("undecided", True)


def test_a_count_that_the_older_exporter_read_off_a_mask_is_found():
    class Pooling(nn.Module):
        def forward(self, x, mask):
            return (x * mask).sum(1) / mask.sum().item()

    report = ulpine.check(Pooling(), "numpy", inputs=(random(1, 4), torch.tensor([[1, 1, 1, 0]])), dynamo=False)
    assert [(f.verdict, f.sample) for f in report.findings] == [("model-fault", "a second call")]


def test_an_encoder_with_padding_is_held_to_the_path_that_is_exported():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

        def forward(self, x, padding):
            return self.inner(x, src_key_padding_mask=padding)

    inputs = random(2, 4, 8), torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()
    assert ulpine.check(Encoder().eval(), "numpy", inputs=inputs, dynamo=False).verdict == "sound"
    assert torch.backends.mha.get_fastpath_enabled()

"""Kernels that only a GPU has, in stand-ins that run on the CPU."""

import pytest
import torch

import ulpine

aten = torch.ops.aten


@pytest.mark.parametrize(("factor", "verdict"), [(1, "sound"), (1.001, "wrong")])
def test_the_dropout_of_a_fused_attention_is_found_and_its_gradient_held_to_it(faulty, factor, verdict):
    def attend(q, k, v, kept):
        return ((q @ k.mT / 2).softmax(-1) * kept / 0.75) @ v

    def forward(_, q, k, v, bias, has_sums, rate):
        draws.append(torch.rand(*q.shape[:-1], k.size(-2)) >= rate)
        return attend(q, k, v, draws[-1]), torch.zeros(q.shape[:-1]), torch.tensor(0), torch.tensor(0)

    def backward(_, gradient, q, k, v, *rest):
        shares = (q @ k.mT / 2).softmax(-1)
        of_scores = aten._softmax_backward_data(gradient @ v.mT * draws[0] / 0.75, shares, -1, q.dtype) / 2
        return of_scores @ k * factor, of_scores.mT @ q, (shares * draws[0] / 0.75).mT @ gradient, None

    draws, operands = [], [torch.randn(2, 3, 10, 4, requires_grad=True) for _ in range(3)]
    op = aten._scaled_dot_product_efficient_attention.default
    with (
        faulty(op, forward),
        faulty(aten._scaled_dot_product_efficient_attention_backward.default, backward),
        ulpine.audit() as audit,
    ):
        op(*operands, None, True, 0.25)[0].square().sum().backward()
    assert audit.report.verdict == verdict, audit.report


def test_a_triton_kernel_is_unjudged_until_it_has_a_reference(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    triton = pytest.importorskip("triton", reason="PyTorch brings Triton only on Linux")
    import triton.language as tl

    @triton.jit
    def scale(source, target, count, factor, block: tl.constexpr):
        at = tl.arange(0, block)
        tl.store(target + at, tl.load(source + at) * factor, mask=at < count)

    def report(count):
        with ulpine.audit() as audit:
            scale[(1,)](torch.randn(16), torch.zeros(16), count, factor=0.3, block=16, num_warps=2)
        return audit.report

    monkeypatch.setitem(globals(), "tl", tl)
    assert [(f.verdict, f.places[0].op) for f in report(16).findings] == [("undecided", "triton_kernel.scale")]
    ulpine.register_reference(scale, lambda source, target, count, factor, block: target.copy_(source * factor))
    assert report(16).verdict == "sound"
    assert "last element" in report(15).findings[0].cause

"""The audit on healthy code that reaches the kernels that only a GPU has: python -m benchmarks.audit_gpu"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ulpine


def attention(backend, dtype, rate):
    q, k, v = (torch.randn(2, 4, 150, 64, device="cuda", dtype=dtype, requires_grad=True) for _ in range(3))
    with sdpa_kernel(backend):
        y = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
    y.backward(torch.randn_like(y))


def steps(optimiser, dtype=torch.float16, **settings):
    model = nn.Sequential(nn.Linear(64, 128), nn.RMSNorm(128), nn.Dropout(0.1), nn.SiLU(), nn.Linear(128, 8)).cuda()
    optimiser, scaler = optimiser(model.parameters(), 0.01, **settings), torch.amp.GradScaler(init_scale=2.0**20)
    for _ in range(6):
        with torch.autocast("cuda", dtype):
            loss = nn.functional.mse_loss(model(torch.randn(32, 64, device="cuda")), torch.ones(32, 8, device="cuda"))
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()


def layer(make, *shape):
    y = make().cuda()(torch.randn(shape, device="cuda", requires_grad=True))
    (y[0] if isinstance(y, tuple) else y).square().sum().backward()


def in_tf32():
    torch.set_float32_matmul_precision("high")
    layer(lambda: nn.Linear(256, 256), 64, 256)
    layer(lambda: torch.compile(nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 64))), 64, 256)
    torch.set_float32_matmul_precision("highest")


@triton.jit
def _exponential(source, target, block: tl.constexpr):
    tl.store(target + tl.arange(0, block), tl.exp(tl.load(source + tl.arange(0, block))))


def triton_kernel():
    ulpine.register_reference(_exponential, lambda source, target, block: target.copy_(source.exp()))
    _exponential[(1,)](torch.randn(256, device="cuda"), torch.empty(256, device="cuda"), block=256)


KERNELS = [(SDPBackend.EFFICIENT_ATTENTION, torch.float32), (SDPBackend.EFFICIENT_ATTENTION, torch.float16)]
KERNELS += [(SDPBackend.FLASH_ATTENTION, torch.bfloat16), (SDPBackend.CUDNN_ATTENTION, torch.bfloat16)]
WORKS = {
    **{f"{b.name} {t} dropout {rate}": partial(attention, b, t, rate) for b, t in KERNELS for rate in (0.0, 0.1)},
    "fused AdamW with loss scaling": partial(steps, torch.optim.AdamW, fused=True),
    "foreach Adam with loss scaling": partial(steps, torch.optim.Adam),
    "fused SGD with loss scaling": partial(steps, torch.optim.SGD, momentum=0.9, fused=True),
    "a wide convolution": partial(layer, lambda: nn.Conv2d(64, 64, 3, padding=1), 8, 64, 28, 28),
    "an LSTM": partial(layer, lambda: nn.LSTM(32, 32), 10, 4, 32),
    "a Triton kernel": triton_kernel,
    "TF32 products, eager and compiled": in_tf32,
    "CUDA graphs": partial(layer, lambda: torch.compile(nn.Linear(64, 64), mode="reduce-overhead"), 8, 64),
}

if __name__ == "__main__":
    for title, work in WORKS.items():
        with ulpine.audit() as audit:
            work()
        (result,) = audit.report.results
        print(f"{title}: {result.verdict}, {result.judged} of {len(result.nodes)} nodes, {result.sensitivity}")
        for finding in result.findings:
            print(f"    {[place.op for place in finding.places[:3]]}: {finding.cause} {finding.evidence[:2]}")

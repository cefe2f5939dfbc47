"""The audit on programs that were written from public reports of PyTorch's faults, by their issue numbers.

    python -m benchmarks.audit_reports [--cut] [NUMBER ...]

Whether a fault is there in this release is settled without Ulpine: a compiled program is set beside its eager run, and
an eager one beside its run in float64. Only --cut lets the audit cut a fault down, which is slow.
"""

import argparse

import torch
from torch import randn
from torch.utils._pytree import tree_leaves

import ulpine
from ulpine.targets.pytorch import compiled


def read_as_pairs(table):
    doubled = (table.view(torch.int32) * 3).sub_(5)
    table[:, 1:4] = 7
    return doubled.view(torch.int64)


def copy_then_bump(backup, state):
    backup[0:, :] = state[0:, :]
    return state.add_(2)


def sum_then_look_up(x, rows):
    return x.new_zeros(1, x.size(1)).scatter_add_(0, rows[:, None].expand_as(x), x).index_select(0, rows)


def twice_added(x):
    y = torch.zeros_like(x)
    y[:, 1] += x[:, 0].abs()
    y[:, 1] += x[:, 0].abs()
    return y.sum()


def doubled_rows(rows, table):
    table[rows + 3] += table[rows + 3]


def mean_by_index(x):
    return x.new_zeros(1).index_reduce(0, torch.zeros(len(x), dtype=torch.long), x, "mean", include_self=False)


COMPILED = {
    198101: (read_as_pairs, lambda: [torch.arange(30).reshape(5, 6)]),
    198131: (copy_then_bump, lambda: [randn(4, 5), randn(4, 5)]),
    191571: (sum_then_look_up, lambda: [randn(9, 4), torch.zeros(9, dtype=torch.long)]),
    136662: (torch.func.grad(twice_added), lambda: [randn(4, 3)]),
    138908: (doubled_rows, lambda: [torch.full((1, 2), -3), randn(3, 32)]),
    180771: (torch.func.grad(lambda x, y: x.slice_scatter(y, 0, 0, 3).sum()), lambda: [randn(7), randn(3)]),
    189518: (
        lambda x: x * torch.ones(3, 6, dtype=torch.bool).cumsum(1, dtype=torch.bfloat16),
        lambda: [torch.tensor(2)],
    ),
    191499: (lambda x: (x.min(), x.argmin()), lambda: [torch.randint(3, 120, (20,), dtype=torch.uint8)]),
    184893: (lambda x: tuple(x.min(0)), lambda: [randn(5, 32) > 0]),
    183082: (lambda x: x.clone().sin_().t().argmax(), lambda: [randn(4, 9)]),
    105264: (lambda x: (x + x).to(torch.int16), lambda: [torch.tensor(200, dtype=torch.uint8)]),
}
EAGER = {
    139242: (mean_by_index, lambda: [(torch.arange(600) % 2).bfloat16()]),
    91690: (lambda x: x.t().narrow_copy(1, 0, 7), lambda: [randn(7, 3)]),
}


def outcome(program, make, change=lambda x: x):
    torch.manual_seed(0)
    inputs = list(map(change, make()))
    return [x for x in tree_leaves((program(*inputs), inputs)) if x is not None]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int)
    parser.add_argument("--cut", action="store_true")
    options = parser.parse_args()
    if not options.cut:
        compiled.cut_down = lambda *_: None
    for number in options.numbers or [*COMPILED, *EAGER]:
        program, make = (COMPILED | EAGER)[number]
        is_compiled = number in COMPILED
        right = outcome(program, make, (lambda x: x) if is_compiled else lambda x: x.double().contiguous())
        with ulpine.audit() as audit:
            got = outcome(torch.compile(program) if is_compiled else program, make)
        is_there = any(
            (is_compiled and a.dtype != b.dtype) or not torch.allclose(a.double(), b.double(), 0.02, 1e-4)
            for a, b in zip(got, right, strict=True)
        )
        told = [
            f"{[place.op for place in f.places[:4]]} {f.cause:.150} {f.workaround}" for f in audit.report.findings[:1]
        ]
        print(f"{number}: the fault is {'there' if is_there else 'absent'}; {audit.report.verdict}", *told, flush=True)


if __name__ == "__main__":
    main()

"""Mutated models through a whole check. `python -m tests.guards.fuzzing FIRST LAST` tries a range of seeds."""

import random
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache

import ulpine
from tests.guards import bombs
from tests.guards.mutants import mutated
from tests.support.backends import Stepped
from ulpine.errors import BackendError, UsageError
from ulpine.graph.cases import case_graphs
from ulpine.graph.evaluate import declared_step
from ulpine.graph.proto import to_proto
from ulpine.ops import records


class InProcess(Stepped):
    """`numpy` without its worker, which likewise makes a refusal of any exception."""

    def __init__(self):
        super().__init__(lambda call, graph: declared_step(call))

    def run(self, graph, feed, repeat=1):
        try:
            return super().run(graph, feed, repeat)
        except Exception as error:
            raise BackendError(repr(error)) from error


@cache
def originals():
    """A case of every operator, with its integer operands as weights, and some models with more structure."""
    models = [bombs.nested(2), bombs.looping(bombs.NEGATE, n=3), bombs.with_sparse(4)] * 4
    models += [bombs.calling(["t = NEXT(x)  y = NEXT(t)", "y = Neg(x)"])] * 4
    for record in records().values():
        for graph, feed in list(case_graphs(record, 0))[:1]:
            fixed = {name: value for name, value in feed.items() if value.dtype.kind != "f" or value.size < 5}
            inputs = tuple(port for port in graph.inputs if port.name not in fixed)
            models.append(to_proto(replace(graph, inputs=inputs, weights={**graph.weights, **fixed})))
    return models


def mutant(seed):
    rng = random.Random(seed)
    return mutated(rng.choice(originals()), rng, sorted(op for _, op in records()))


def outcome(model, backend=None):
    """The verdict, or "refused". Anything else that happens is a fault."""
    with suppress(UsageError):
        report = ulpine.check(model.SerializeToString(), backend or InProcess(), repeat=1)
        assert ulpine.Report.from_json(report.to_json()).verdict in report.text(nodes=True)
        return report.verdict
    return "refused"


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, end=" ", flush=True)
        print(outcome(mutant(seed)))

"""How far each lossy layer alone moves the outputs, measured on one build that has a switch on every layer."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ulpine.backends.protocol import Backend
from ulpine.backends.runner import BackendRunner
from ulpine.changes.hybrid import Splicer
from ulpine.changes.layers import Layer
from ulpine.explain.agreement import measure
from ulpine.judge.comparison import Tensors
from ulpine.judge.options import Progress

# With more layers than this, they are first tried in groups, and singly only in the groups that matter most.
_MOST_RUNS, _GROUPS = 40, 16
_RUINED = 1e3  # the noise of an output that holds NaN


def ranked(
    splicer: Splicer,
    layers: Sequence[Layer],
    backend: Backend,
    feeds: Sequence[Tensors],
    progress: Progress,
    *,
    kept_right: Collection[str] = (),
    in_full: bool = False,
) -> dict[Layer, float | None]:
    """The worst first, each with the power of its noise in the outputs as a share of the signal's.

    That is None for a layer that was tried only in a group. Raises `BackendError` and `UsageError`.
    """
    graph, switches = splicer.switched([*dict.fromkeys([*(layer.end for layer in layers), *kept_right])])
    run = BackendRunner(backend, graph)

    def outputs(feed: Tensors, lossy: Sequence[Layer]) -> Tensors:
        ends = {layer.end for layer in lossy}
        return run({**feed, **{switch: np.array(end not in ends) for end, switch in switches.items()}})

    def noise(lossy: Sequence[Layer]) -> float:
        results = [measure("", outputs(feed, lossy), right) for feed, right in zip(feeds, references, strict=True)]
        powers = [one.error or 0.0 if one.snr is None else 10 ** (-one.snr / 10) for one in results]
        return float(np.minimum(powers, _RUINED).mean())

    references = [outputs(feed, ()) for feed in feeds]
    order, runs = list(layers), len(layers)
    if not in_full and len(layers) > _MOST_RUNS:
        groups = [[layers[index] for index in part] for part in np.array_split(range(len(layers)), _GROUPS)]
        order, runs = [x for group in sorted(groups, key=noise, reverse=True) for x in group], _MOST_RUNS - _GROUPS
    noises = {}
    for index, layer in enumerate(order[:runs]):
        progress("ranking the layers", index, runs)
        noises[layer] = noise([layer])
    return {**dict(sorted(noises.items(), key=lambda entry: -entry[1])), **dict.fromkeys(order[runs:])}

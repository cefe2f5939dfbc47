"""A model's backward pass, ready to be judged."""

from __future__ import annotations

import numpy as np

from ulpine.errors import NoReferenceError, UsageError
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import declared_step, evaluate
from ulpine.graph.gradient import PREFIX, differentiate, is_differentiable, parameters
from ulpine.numerics.formats import is_float


def backward_pass(model: Subgraph, seed: int) -> Subgraph:
    """The gradients of all float inputs and parameters. Those of the outputs are drawn at random."""
    graph, feed = model.graph, dict(model.feed)
    floats = (name for name, value in feed.items() if isinstance(value, np.ndarray) and is_float(value.dtype))
    wrt = [*(name for name in floats if is_differentiable(graph, name)), *parameters(graph)]
    if not wrt:
        raise UsageError(f"{graph.name} has no float input or parameter; check it without gradients.")
    backward = differentiate(graph, wrt, feed=feed)
    rng, outputs = np.random.default_rng(seed), None
    for port in backward.inputs[len(graph.inputs) :]:
        shape = [axis for axis in port.shape or () if isinstance(axis, int)]
        if len(shape) < len(port.shape or ()):  # shape inference lost track
            try:
                outputs = outputs or evaluate(graph, model.feed, declared_step)
            except NoReferenceError as error:
                raise UsageError(f"The shapes of the outputs of {graph.name} cannot be found: {error}.") from error
            shape = outputs[port.name.removeprefix(PREFIX)].shape
        feed[port.name] = np.asarray(rng.standard_normal(shape)).astype(port.dtype)
    return Subgraph(backward, feed)

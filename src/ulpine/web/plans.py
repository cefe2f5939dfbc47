"""A whole graph as plans that need no host between their dispatches, which is all that a page can play."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ulpine.engine.compiler import Compiler
from ulpine.engine.ir.build import constant
from ulpine.engine.ir.tensor import Input, Tensor
from ulpine.engine.ir.types import UnsupportedError, kind_of
from ulpine.engine.plan import Plan, Target
from ulpine.engine.tracing import SEED, Trace, Tracer
from ulpine.errors import BackendError, UsageError
from ulpine.graph.model import Graph
from ulpine.numerics.formats import Array
from ulpine.ops.record import Value

# The kernels that suit a GPU take up to five times as long as need be on a software adapter, so a page gets both kinds.
TARGETS = (Target(), Target(software=True))


@dataclass(frozen=True)
class Compiled:
    plans: Mapping[Target, Plan]
    feed: Mapping[str, Array]  # the inputs that a page gives
    fixed: Mapping[str, Array]  # inputs that steer the graph, such as a shape, and are now part of the plans


def compile_whole(graph: Graph, feed: Mapping[str, Value]) -> Compiled:
    """For the shapes of `feed`. Raises `UsageError`, naming the node, if part of the graph would need a host."""
    tensors = {name: _tensor(name, value) for name, value in feed.items()}
    try:
        tracer = Tracer(graph)
        trace = _trace(tracer, tensors)
        fixed = trace.assumed
        open_inputs = tuple(port for port in graph.inputs if port.name not in fixed)
        given = {port.name: tensors[port.name] for port in open_inputs}
        if fixed:
            tracer = Tracer(replace(graph, inputs=open_inputs, weights={**graph.weights, **fixed}))
            trace = _trace(tracer, given)
        results = _results(tracer, trace, given)
        plans = {target: Compiler(target).compile(results) for target in TARGETS}
    except BackendError as error:
        raise UsageError(f"{graph.name} cannot be compiled for a browser: {error}.") from None
    return Compiled(plans, given, fixed)


def _tensor(name: str, value: Value) -> Array:
    try:
        if not isinstance(value, np.ndarray):
            raise UnsupportedError("sequences and optionals")
        kind_of(value.dtype)
    except UnsupportedError as error:
        raise UsageError(f"A browser's GPU cannot hold {name!r}, since it has no {error}; change the model.") from None
    return value


def _trace(tracer: Tracer, feed: Mapping[str, Array]) -> Trace:
    trace = tracer.trace(0, feed, {})
    if trace.stop == len(tracer.graph.nodes):
        return trace
    node = tracer.graph.nodes[trace.stop]
    if not trace.on_host:
        reason = "takes a shape or a choice from values that are known only once the model runs"
    elif tracer.trace(0, {**feed, SEED: np.zeros(2, np.uint32)}, {}).stop > trace.stop:
        reason = "draws random numbers"
    else:
        reason = "has no kernel in this form"
    raise UsageError(
        f"Node {node.label} ({node.op}) {reason}, and a page runs everything on the GPU in one go; "
        "export the model up to that node, and do the rest in JavaScript."
    )


def _results(tracer: Tracer, trace: Trace, feed: Mapping[str, Array]) -> dict[str, Tensor]:
    """Every output, in the model's order. One that is an input or a constant is copied by a kernel."""
    results = {}
    for name in (port.name for port in tracer.graph.outputs):
        if name in trace.computed:
            results[name] = trace.computed[name]
        elif name in feed:
            results[name] = Input(feed[name].shape, feed[name].dtype, name)
        else:
            results[name] = constant(_tensor(name, trace.known[name] if name in trace.known else tracer.fixed[name]))
        if not results[name].size:
            raise UsageError(f"The output {name!r} is empty at these input shapes; give others with --shape.")
    return results

"""Backends with faults and quirks planted in them. The product has no switch for any of this."""

from dataclasses import replace

import numpy as np

from ulpine.backends.protocol import Identity, Run
from ulpine.errors import BackendError
from ulpine.graph.cut import upstream
from ulpine.graph.evaluate import declared_step, evaluate, stored
from ulpine.graph.model import Port
from ulpine.numerics.formats import is_float
from ulpine.ops import compute, record_of


class Stepped:
    """Runs each node through `step(call, graph)`. It sees the whole graph, so it can fuse as a runtime would."""

    spec = "stepped"

    def __init__(self, step):
        self.step = step

    def identity(self):
        return Identity("stepped", "1", "cpu")

    def run(self, graph, feed, repeat=1):
        return Run([evaluate(graph, feed, lambda call: self.step(call, graph)) for _ in range(repeat)])

    def remedies(self):
        return ()

    def script(self, graph=None):
        return "def run(model_path, feed):\n    raise NotImplementedError"

    def close(self):
        pass


def faulty(chosen, fault, inner=declared_step):
    """A backend that computes the nodes for which `chosen(node, graph)` holds through `fault(compute, operands)`."""

    def step(call, graph):
        if not chosen(call.node, graph):
            return inner(call)
        dtype = inner(call)[0][1]
        return [
            (stored(fault(lambda values: inner(replace(call, values=values))[0][0], list(call.values)), dtype), dtype)
        ]

    return Stepped(step)


def named(*labels):
    return lambda node, graph: node.label in labels


def fused(*labels):
    """Chooses the last of these nodes, but only where all are there and their inner tensors are not outputs."""

    def chosen(node, graph):
        members = [other for other in graph.nodes if other.label in labels]
        inner = {name for member in members[:-1] for name in member.writes}
        return (
            node.label == labels[-1] and len(members) == len(labels) and inner.isdisjoint(p.name for p in graph.outputs)
        )

    return chosen


def narrow_step(format, mode="even", products_only=False):
    """Arithmetic in a narrower format: as OpenVINO's bf16, or with `products_only` as TF32."""

    def narrowed(v):
        """The lowest float32, a common mask, becomes the lowest value of the format."""
        return format.round(np.where(v == np.finfo(np.float32).min, -format.largest, v), mode)

    def step(call):
        record = record_of(call.node)
        if call.node.op in ("Constant", "Resize") or (products_only and not record.products):
            return declared_step(call)
        values = [narrowed(v) if v is not None and v.dtype == np.float32 else v for v in call.values]
        results = [(stored(r.value, r.dtype), r.dtype) for r in compute(replace(call, values=values))]
        return [(format.round(v) if is_float(v.dtype) and not products_only else v, t) for v, t in results]

    return step


class Sabotaged:
    """A real backend in which the node with this label goes through `fault(compute, operands)`."""

    def __init__(self, inner, label, fault):
        self.inner, self.label, self.fault = inner, label, fault

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def remedies(self):
        return ()

    def run(self, graph, feed, repeat=1):
        node = next((node for node in graph.nodes if node.label == self.label), None)
        if node is None:
            return self.inner.run(graph, feed, repeat)
        known = {**graph.weights, **feed}
        known |= self._part(graph, upstream(graph, node.reads), known, node.reads)

        def run_node(values):
            operands = {name: value for name, value in zip(node.inputs, values, strict=True) if name}
            return self._part(graph, {node}, operands, node.outputs[:1])[node.outputs[0]]

        result = {node.outputs[0]: self.fault(run_node, [known.get(name) for name in node.inputs])}
        wanted = [port.name for port in graph.outputs]
        result |= self._part(graph, set(graph.nodes) - {node}, {**graph.weights, **feed, **result}, wanted)
        return Run([{name: result[name] for name in wanted if name in result}] * repeat)

    def _part(self, graph, members, known, wanted):
        nodes = tuple(node for node in graph.nodes if node in members)
        made = {name for node in nodes for name in node.writes}
        if not made.intersection(wanted):
            return {}
        read = {name: known[name] for node in nodes for name in node.reads if name not in made}
        feed = {name: value for name, value in read.items() if name not in graph.weights}
        part = replace(
            graph,
            nodes=nodes,
            inputs=tuple(Port.like(*item) for item in feed.items()),
            outputs=tuple(Port(name) for name in dict.fromkeys(wanted) if name in made),
            weights={name: value for name, value in read.items() if name not in feed},
            source=None,
        )
        return dict(self.inner.run(part, feed).outputs[0])


def dropping(channel, axis, zero=0):
    def fault(compute, operands):
        x = np.array(operands[0])
        if channel < x.shape[axis]:
            np.moveaxis(x, axis, 0)[channel] = operands[2] if zero is None else zero
        return compute([x, *operands[1:]])

    return fault


def editing(edit):
    """A fault that changes a copy of the right result."""

    def fault(compute, operands):
        y = np.array(compute(operands))
        edited = edit(y)
        return y if edited is None else np.asarray(edited, y.dtype)

    return fault


@editing
def one_element(y):
    y.reshape(-1)[y.size // 3] += 0.01 * np.abs(y).max()


@editing
def shifted_row(y):
    row = y[..., y.shape[-2] // 2, :]
    row[...] = np.roll(row, 1, -1)


@editing
def scaled(y):
    return y * np.float32(1.001)


def crash(compute, operands):
    raise BackendError("planted crash")


class WholeOnly:
    """A runner that takes the model with any outputs, and refuses its parts."""

    def __init__(self, inner, model):
        self.inner, self.model = inner, model

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def run(self, graph, feed, repeat=1):
        if len(graph.nodes) < len(self.model.nodes) or graph.inputs != self.model.inputs:
            raise BackendError("not my model")
        return self.inner.run(graph, feed, repeat)

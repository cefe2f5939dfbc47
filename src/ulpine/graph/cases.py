"""The test cases of operator records, as graphs that any backend can run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import helper, numpy_helper

from ulpine.graph.cut import port_of
from ulpine.graph.evaluate import declared_step, evaluate
from ulpine.graph.model import Graph, Port
from ulpine.graph.proto import from_proto
from ulpine.numerics.formats import Array
from ulpine.ops.record import Record


def case_graphs(record: Record, seed: int | np.random.Generator) -> Iterator[tuple[Graph, dict[str, Array]]]:
    """Each of the record's cases for this seed, as a graph of one node and its feed."""
    for case in record.cases(np.random.default_rng(seed)) if record.cases else ():
        names = ["" if value is None else f"x{index}" for index, value in enumerate(case.inputs)]
        given = {name: np.asarray(value) for name, value in zip(names, case.inputs, strict=True) if name}
        weights = {names[index]: given[names[index]] for index in case.constant if names[index]}
        feed = {name: value for name, value in given.items() if name not in weights}
        outputs = [f"y{index}" for index in range(case.outputs)]
        attrs = {k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in case.attrs.items()}
        node = helper.make_node(record.op, names, outputs, record.op, domain=record.domain, **attrs)
        opsets = [helper.make_opsetid(*entry) for entry in {record.domain: case.domain_opset, "": case.opset}.items()]
        bare = helper.make_model(helper.make_graph([node], "case", [], []), opset_imports=opsets)
        graph = replace(
            from_proto(bare),
            inputs=tuple(Port.like(*item) for item in feed.items()),
            outputs=tuple(map(Port, outputs)),
            weights=weights,
            ir_version=10,
            name=record.op,
        )
        results = evaluate(graph, feed, declared_step)
        yield replace(graph, outputs=tuple(replace(port_of(*item), shape=None) for item in results.items())), feed

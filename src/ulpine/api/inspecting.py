"""`ulpine.inspect`."""

from __future__ import annotations

import os

from ulpine.api.llamas import open_gguf
from ulpine.backends.survey import survey
from ulpine.graph.load import ModelSource, load_model, model_path
from ulpine.inspection.gguf import settings_of, weights_of_gguf
from ulpine.inspection.health import examine_weights
from ulpine.inspection.operators import operator_uses, operators_of
from ulpine.inspection.weights import is_safetensors, weights_of_graph, weights_of_safetensors
from ulpine.report.inspection import Inspection, Terminal
from ulpine.targets.ggml.file import is_gguf


def inspect(file: ModelSource) -> Inspection:
    """What an ONNX, GGUF or safetensors file holds, and whether its weights look healthy. Nothing is run."""
    if isinstance(file, str | os.PathLike):
        name = os.fspath(file)
        path = model_path(name)
        if is_gguf(path):
            model = open_gguf(name)
            return Inspection(name, "gguf", examine_weights(weights_of_gguf(model)), settings=settings_of(model))
        if is_safetensors(path):
            return Inspection(name, "safetensors", examine_weights(weights_of_safetensors(path)))
    graph = load_model(file)
    operators = operators_of(graph)
    with survey(list(operators)) as answers:  # the runtimes are asked while the weights are read
        health = examine_weights(weights_of_graph(graph))
        lacking = answers()
    return Inspection(
        graph.name,
        "onnx",
        health,
        opsets={domain or "ai.onnx": version for domain, version in graph.opsets.items()},
        inputs=tuple(map(Terminal.of, graph.inputs)),
        outputs=tuple(map(Terminal.of, graph.outputs)),
        operators=operator_uses(operators, lacking),
        backends=tuple(lacking),
    )

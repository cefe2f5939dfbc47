"""`ulpine.gradient`."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from ulpine.api.arguments import listed
from ulpine.graph.gradient import differentiate
from ulpine.graph.load import ModelSource, load_model
from ulpine.graph.proto import to_proto


def gradient(model: ModelSource, wrt: str | Iterable[str], *, keep_outputs: bool = False) -> onnx.ModelProto:
    """The model's backward pass, as a model of standard operators. Raises `UsageError` if an operator has no rule.

    It takes the model's inputs, and `grad_<output>` for each float output, and gives `grad_<name>` for each of `wrt`.

    Args:
        model: a path, an `hf://` address, an `onnx.ModelProto` or its bytes.
        wrt: names of inputs, weights or inner tensors.
        keep_outputs: also give the model's own outputs, ahead of the gradients.
    """
    return to_proto(differentiate(load_model(model), listed(wrt), keep_outputs=keep_outputs))

"""Running single nodes on real runtimes, and scoring their outputs against the operator records."""

from dataclasses import replace
from functools import cache

import numpy as np
import onnxruntime
from onnx import helper

from ulpine.backends.adapters.ov import import_openvino
from ulpine.graph.evaluate import call_of, typed
from ulpine.graph.proto import from_proto, to_proto
from ulpine.numerics.compare import distance, scores, worst
from ulpine.numerics.formats import FLOAT32, format_of, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops import compute, records

# The modules whose operators compute, as opposed to moving or converting data.
FAMILIES = (
    *("arithmetic", "transcendental", "activations", "matmul", "conv", "pools", "reductions", "cumulative", "softmax"),
    *("norms", "vector_norms", "resize", "sampling", "regions", "losses", "recurrent", "attention", "rotary"),
    *("spectral", "fused", "fused_attention", "linear_attention"),
)


def family(record):
    return record.reference.__module__.rpartition(".")[2]


def name_of(record):
    return f"{record.domain}.{record.op}".lstrip(".")


COMPUTING = {name_of(record): record for record in records().values() if family(record) in FAMILIES}


class Refused(Exception):
    """The runtime has no kernel for this node."""


def on_onnxruntime(graph, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        model = to_proto(graph).SerializeToString()
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feed)
    except Exception as error:
        raise Refused(str(error)) from error


@cache
def _core():
    return import_openvino().Core()


def on_openvino(graph, feed):
    # On a processor with VNNI it would otherwise quantise whatever meets an integer weight.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "INFERENCE_NUM_THREADS": 1}
    try:
        model = _core().compile_model(_core().read_model(to_proto(graph).SerializeToString()), "CPU", settings)
        results = model([next(feed[name] for name in port.names if name in feed) for port in model.inputs])
    except Exception as error:
        raise Refused(str(error)) from error
    return [results[index] for index in range(len(graph.outputs))]


RUNTIMES = {"onnxruntime": on_onnxruntime, "openvino": on_openvino}


def single(op, *operands, opset=21, domain="", outputs=1, **attrs):
    """A graph of one node, and its feed. None omits an operand."""
    feed = {f"x{index}": np.asarray(x) for index, x in enumerate(operands) if x is not None}
    names = [f"x{index}" if x is not None else "" for index, x in enumerate(operands)]
    node = helper.make_node(op, names, [f"y{index}" for index in range(outputs)], op, domain=domain, **attrs)
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feed.items()
    ]
    body = helper.make_graph([node], op, inputs, [helper.make_empty_tensor_value_info(name) for name in node.output])
    opsets = [helper.make_opsetid(*entry) for entry in {domain: 1, "": opset}.items()]
    return from_proto(helper.make_model(body, opset_imports=opsets, ir_version=10)), feed


def call_in(graph, feed):
    return call_of(graph.nodes[0], {name: typed(value) for name, value in {**graph.weights, **feed}.items()})


def exact(op, *operands, **attrs):
    return compute(call_in(*single(op, *operands, **attrs)))[0].value


def rounding_for(call, result, **arithmetic):
    floats = (dtype for dtype in (result.dtype, *call.dtypes) if dtype is not None and is_float(dtype))
    return Rounding.declared(next(map(format_of, floats), FLOAT32), **arithmetic)


def score(graph, feed, outputs, **arithmetic):
    """The worst error of any element of `outputs`, as a share of its allowance."""
    call, found = call_in(graph, feed), 0.0
    for got, result in zip(outputs, compute(call), strict=True):
        if isinstance(got, list):  # of maps, which only ZipMap makes
            found = max(found, 0 if got == result.value else np.inf)
            continue
        if got.shape != result.value.shape:
            return np.inf
        if result.choose:
            result = replace(result, value=result.choose(outputs))
        largest = format_of(result.dtype).largest if is_float(result.dtype) else np.inf
        allowance = result.allowance(rounding_for(call, result, **arithmetic))
        found = max(found, worst(scores(distance(got, result.value, largest), allowance)))
    return found

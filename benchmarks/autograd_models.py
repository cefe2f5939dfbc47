"""Saves models for `benchmarks.autograd`, each with its inputs and PyTorch's gradients in float32 and float64.

.venv-zoo/bin/python -m benchmarks.autograd_models FOLDER [NAME]...
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers
from onnx import TensorProto, helper
from torchvision.ops import deform_conv2d

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def resnet18():
    network = torchvision.models.resnet18()
    for parameter in network.parameters():  # or the norms would all be alike, and hide a mix-up
        parameter.data += 0.01 * torch.randn_like(parameter)
    return network, {"image": torch.randn(2, 3, 96, 96)}


def minilm():
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = transformers.AutoModel.from_pretrained(MINILM, attn_implementation="eager")

        def forward(self, tokens, mask):
            return self.bert(input_ids=tokens, attention_mask=mask).last_hidden_state

    tokens, mask = torch.randint(1000, 1012, (2, 16)), (torch.arange(16) < torch.tensor([[16], [11]])).long()
    return Encoder().eval(), {"tokens": tokens, "mask": mask}


def export_network(path, network, feed):
    mode = torch.onnx.TrainingMode.PRESERVE
    axes = {name: {0: "batch"} for name in (*feed, "y")}
    options = {"input_names": list(feed), "output_names": ["y"], "dynamic_axes": axes, "opset_version": 17}
    exported = copy.deepcopy(network)
    torch.onnx.export(
        exported, tuple(feed.values()), path, training=mode, do_constant_folding=False, dynamo=False, **options
    )

    def run(dtype):
        twin = copy.deepcopy(network).to(dtype)
        inputs = {
            name: x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x for name, x in feed.items()
        }
        return twin(*inputs.values()), inputs | dict(twin.named_parameters())

    save_gradients(path, {name: x.detach() for name, x in feed.items()}, run)


def export_deformed(path):
    shapes = {"x": (2, 8, 9, 11), "w": (6, 4, 3, 2), "offset": (2, 24, 5, 13), "bias": (6,), "mask": (2, 12, 5, 13)}
    feed = {name: torch.randn(shape) for name, shape in shapes.items()}
    attrs = {"strides": [2, 1], "pads": [1, 2, 1, 2], "dilations": [1, 2], "group": 2, "offset_group": 2}
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([helper.make_node("DeformConv", list(feed), ["y"], **attrs)], "deformed", ports, [output])
    path.write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10).SerializeToString()
    )

    def run(dtype):
        inputs = {name: x.to(dtype, copy=True).requires_grad_() for name, x in feed.items()}
        x, w, offset, bias, mask = inputs.values()
        return deform_conv2d(x, offset, w, bias, (2, 1), (1, 2), (1, 2), mask), inputs

    save_gradients(path, feed, run)


def save_gradients(path, feed, run):
    seed = None
    for dtype, suffix in ((torch.float32, ".float32.npz"), (torch.float64, ".float64.npz")):
        y, leaves = run(dtype)
        seed = torch.randn_like(y) if seed is None else seed
        y.backward(seed.to(dtype))
        np.savez(path.with_suffix(suffix), **{name: x.grad.numpy() for name, x in leaves.items() if x.grad is not None})
    np.savez(path.with_suffix(".inputs.npz"), grad_y=seed.numpy(), **{name: x.numpy() for name, x in feed.items()})


EXPORTS = {
    "resnet18": lambda path: export_network(path, *resnet18()),
    "minilm": lambda path: export_network(path, *minilm()),
    "deformed": export_deformed,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXPORTS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names or EXPORTS:
        torch.manual_seed(0)
        EXPORTS[name](options.folder / f"{name}.onnx")


if __name__ == "__main__":
    main()

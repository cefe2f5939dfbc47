"""Builds an image classifier that runs in the browser, as a folder of static files.

    python examples/classifier/build.py site
    python examples/classifier/build.py site --model squeezenet.onnx
    python examples/classifier/build.py site --model pets.onnx --labels pets.txt --mean 0.5 0.5 0.5 --std 0.5 0.5 0.5

Another model must take one RGB image, channels first or last, and give a logit or a probability for each class.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import ulpine
from ulpine.api.folders import require_room, write_files
from ulpine.errors import UlpineError, UsageError
from ulpine.graph.hub import download
from ulpine.graph.load import load_model
from ulpine.web.bundle import FORMAT, as_json

HERE = Path(__file__).parent
PAGES = ("index.html", "classify.js", "classify.css")
SETTINGS = "classifier.json"
SIDE = 224  # of a model that takes any size
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, for pixels from 0 to 1
RESHAPES = ("Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Cast")


def imagenet_labels():
    names = json.loads(download("hf://microsoft/resnet-50/config.json").read_bytes())["id2label"]
    return [names[str(number)].partition(",")[0] for number in range(len(names))]


def image_input(graph):
    """The name and the shape of the model's input, and whether its channels come last."""
    if len(graph.inputs) != 1 or len(graph.outputs) != 1:
        raise UsageError(
            f"The model has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs; the page needs one of each."
        )
    (port,) = graph.inputs
    sizes = [size if isinstance(size, int) else None for size in port.shape or ()]
    is_image = len(sizes) == 4 and sizes[0] in (1, None) and 3 in (sizes[1], sizes[3])
    if not is_image or port.dtype not in (np.float32, np.float16):
        taken = f"{port.dtype}{list(port.shape or ())}"
        raise UsageError(f"The model takes {taken}; the page gives floats, as [1, 3, H, W] or [1, H, W, 3].")
    return port.name, (1, *(size or SIDE for size in sizes[1:])), sizes[1] != 3


def gives_probabilities(graph, scores):
    """A softmax shows in the scores, however it is written. A sigmoid does not."""
    node = graph.producers.get(graph.outputs[0].name)
    while node and node.op in RESHAPES:
        node = graph.producers.get(node.inputs[0])
    return bool(node and node.op == "Sigmoid") or bool(scores.min() >= 0 and abs(scores.sum() - 1) < 0.01)


def labels_for(scores, labels):
    if max(scores.shape, default=1) != scores.size:
        raise UsageError(f"The model gives the shape {list(scores.shape)}; the page needs one score for each class.")
    if (scores.size, len(labels)) == (1001, 1000):  # as TensorFlow's ImageNet models count
        return ["background", *labels]
    if scores.size != len(labels):
        raise UsageError(
            f"The model has {scores.size:,} classes, and there are {len(labels):,} labels; give its own with --labels."
        )
    return labels


def build(model, labels, folder, mean=None, std=None):
    """Raises `UsageError`, before it writes anything, for a model whose answers the page would misread."""
    require_room(folder, [*PAGES, SETTINGS], [SETTINGS])
    graph = load_model(model)
    name, shape, channels_last = image_input(graph)
    if channels_last and not (mean and std):
        raise UsageError(
            "The model takes its channels last, and such models seldom use ImageNet's normalisation; give --mean and "
            "--std, such as 0.5 0.5 0.5 for both if it takes pixels from -1 to 1."
        )
    if not (np.isfinite([mean or MEAN, std or STD]).all() and all(std or STD)):
        raise UsageError("--mean and --std must be finite, and --std cannot be 0.")
    image = np.random.default_rng(0).standard_normal(shape).astype(graph.inputs[0].dtype)
    (scores,) = ulpine.Session(model, on="numpy").run({name: image}).values()
    settings = {
        "format": FORMAT,
        "labels": labels_for(np.asarray(scores), labels),
        "probabilities": gives_probabilities(graph, np.asarray(scores, np.float64)),
        "channelsLast": channels_last,
        "mean": mean or MEAN,
        "std": std or STD,
    }
    ulpine.export_web(model, folder / "model", inputs={name: image})
    pages = {page: (HERE / page).read_bytes() for page in PAGES}
    write_files(folder, {**pages, SETTINGS: as_json(settings)}, [SETTINGS])


def main():
    import resnet18

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help=f"an ONNX file; by default {resnet18.REPOSITORY}")
    parser.add_argument("--labels", type=Path, help="a text file with a line for each class; by default ImageNet's")
    parser.add_argument("--mean", type=float, nargs=3, help="taken from R, G and B, which run from 0 to 1")
    parser.add_argument("--std", type=float, nargs=3, help="what they are then divided by; both default to ImageNet's")
    given = parser.parse_args()
    try:
        labels = given.labels.read_text("utf-8-sig").strip().splitlines() if given.labels else imagenet_labels()
        build(given.model or resnet18.pretrained(), labels, given.folder, given.mean, given.std)
    except (UlpineError, OSError, UnicodeError) as error:
        sys.exit(str(error))
    print(f"In {given.folder}, run `python -m http.server --bind 127.0.0.1` and open http://127.0.0.1:8000/")


if __name__ == "__main__":
    main()

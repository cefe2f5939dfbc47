"""What only a comparison of two models reports: the meaning of its verdicts, its ranked layers and its repair."""

from __future__ import annotations

import json

from ulpine.judge.results import Result
from ulpine.report.page import Page, counted, figure

MEANINGS = {
    "sound": "It computes what {} does, to within the rounding of that model's types.",
    "wrong": "It does not compute what {} does, and no rounding or quantisation explains that.",
    "imprecise": "It computes what {} does, but with fewer bits.",
    "model-fault": "It overflows or makes NaN where {} does not.",
    "undecided": "Not all of it could be compared with {}, so this is not a pass.",
}
LAYER_HEADER = ("", "operator", "loss", "share of the noise", "SNR alone (dB)")
MOST_LAYERS = 5


def layers_title(result: Result, most: int = MOST_LAYERS) -> str:
    selection = f"the worst {most} of " if len(result.layers) > most else ""
    return f"By their effect on the outputs: {selection}{counted(len(result.layers), 'layer')}"


def layer_rows(result: Result, most: int = MOST_LAYERS) -> list[tuple[str, ...]]:
    """A layer goes by its name in the original, which is the one that a quantiser takes."""
    return [
        (
            (*layer.original_nodes, layer.place.label)[0],
            layer.place.op,
            ", ".join(layer.kinds),
            f"{layer.share:.1%}",
            figure(layer.snr, ".1f"),
        )
        for layer in result.layers[:most]
    ]


def repair_fields(result: Result) -> dict[str, list[str]]:
    if (repair := result.repair) is None:
        return {}
    names = list(dict.fromkeys(name for layer in repair.restored for name in layer.original_nodes))
    reached = [f"{floor.metric} {floor.reached:.6g}" for floor in repair.floors if floor.reached is not None]
    fields = {
        "Repair": [repair.words],
        "Reached": [", ".join(reached)],
        "Exclude": [json.dumps(names), "Give these nodes to your quantiser or converter to leave as they are."],
    }
    return {
        label: texts for label, texts in fields.items() if texts[0] and (label != "Exclude" or (repair.path and names))
    }


def put_comparison(page: Page, result: Result) -> None:
    if result.layers:
        page.gap()
        page.say(layers_title(result), style="bold")
        page.table(LAYER_HEADER, layer_rows(result))
    if result.repair:
        page.gap()
        for label, texts in repair_fields(result).items():
            page.field(label, texts, wrap=label != "Exclude")

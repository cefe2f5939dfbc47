"""Pictures as people save them, and the steps that publishers ask for."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import ulpine
from tests.support.graphs import graph, model
from ulpine.graph.data.reader import Reader
from ulpine.graph.samples import Sample

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = np.repeat(PIXELS[..., :1], 3, 2)


def read(path, port="float[1,3,h,w]", preprocess="scale=1"):
    network = graph(f"g ({port} x) => ({port} y) {{ y = Identity(x) }}")
    return Reader(network, path.with_name("m.onnx"), preprocess).given(Sample("", path))["x"]


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("save", "right"),
    [
        (Image.fromarray(PIXELS).save, PIXELS),
        (rotated, PIXELS),
        (Image.fromarray(GREY[..., 0]).save, GREY),
        (Image.fromarray(GREY[..., 0]).convert("P").save, GREY),
        (Image.fromarray(GREY[..., 0].astype(np.uint16) * 257).save, GREY),
        (
            Image.fromarray(np.dstack([PIXELS, (GREY[..., 0] > 99) * np.uint8(255)])).save,
            np.where(GREY > 99, PIXELS, 255),
        ),
    ],
)
def test_a_picture_gives_what_a_viewer_shows(tmp_path, save, right):
    save(tmp_path / "a.PNG")
    np.testing.assert_array_equal(read(tmp_path / "a.PNG").value[0], right.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("port", "shape"),
    [("uint8[1,h,w,3]", (1, 12, 20, 3)), ("float16[2,1,8,6]", (2, 1, 8, 6)), ("float[3,h,w]", (3, 12, 20))],
)
def test_a_picture_takes_the_form_of_the_input(tmp_path, port, shape):
    Image.fromarray(PIXELS).convert("CMYK").save(tmp_path / "a.jpg")
    value = read(tmp_path / "a.jpg", port, "std=2").value
    assert (value.shape, value.max() > 1) == (shape, port.startswith("uint8"))


NORMAL = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.5, 2]}
TIMM = {
    "input_size": [3, 4, 4],
    "crop_pct": 0.5,
    "interpolation": "bicubic",
    "mean": [0.1, 0.2, 0.3],
    "std": [0.5, 0.5, 2],
}


@pytest.mark.parametrize(
    ("name", "settings", "size", "box"),
    [
        ("preprocessor_config.json", {"size": 4, "resample": 3, **NORMAL}, (4, 4), None),
        ("preprocessor_config.json", {"size": 4, "crop_pct": 0.5, "resample": 3, **NORMAL}, (13, 8), (4, 2, 8, 6)),
        ("preprocessor_config.json", {"size": 8, "crop_size": 4, "resample": 3, **NORMAL}, (13, 8), (4, 2, 8, 6)),
        (
            "processor_config.json",
            {"size": {"shortest_edge": 9, "longest_edge": 10}, "resample": 3, **NORMAL},
            (10, 6),
            None,
        ),
        ("config.json", {"pretrained_cfg": TIMM}, (13, 8), (4, 2, 8, 6)),
    ],
)
def test_the_publishers_steps_are_followed(tmp_path, name, settings, size, box):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (tmp_path / name).write_text(json.dumps(settings), encoding="utf-8-sig")
    right = (np.asarray(Image.fromarray(PIXELS).resize(size, 3).crop(box)) / 255 - [0.1, 0.2, 0.3]) / [0.5, 0.5, 2]
    options = [None, tmp_path, tmp_path / name]
    options += ["resize=8, crop=4, mean=0.1,0.2,0.3, std=.5,.5,2, filter=bicubic"] * bool(box)
    for option in options:
        value = read(tmp_path / "a.png", preprocess=option).value
        np.testing.assert_allclose(value[0].transpose(1, 2, 0), right, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("option", ["std=0", "size=3", "resize=0", "mean=1,2", "scale=1/0", "absent.json", "."])
def test_bad_settings_are_refused(tmp_path, monkeypatch, option):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("a.png")
    with pytest.raises(ulpine.UsageError, match=r"preprocess|absent"):
        read(tmp_path / "a.png", preprocess=option)


def test_a_folder_is_checked_and_its_damaged_picture_is_named(tmp_path):
    onnx.save(model("g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    (folder := tmp_path / "photos" / "cats").mkdir(parents=True)
    for name in ("a.jpg", "b.jpg"):
        Image.fromarray(PIXELS).save(folder / name)
    (folder / "Thumbs.db").write_text("?")
    (folder / "b.jpg").write_bytes((folder / "a.jpg").read_bytes()[:-150])
    report = ulpine.check(tmp_path / "m.onnx", "numpy", samples=folder.parent)
    assert (report.exit_code, [finding.sample for finding in report.findings]) == (3, ["b.jpg"])
    assert "ImageNet's usual steps (assumed" in report.results[0].inputs[0]

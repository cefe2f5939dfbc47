"""Exported folders, as a visitor's browser sees them."""

import json
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from playwright.sync_api import sync_playwright
from scipy.special import softmax

import ulpine
from examples.classifier.build import build
from examples.classifier.resnet18 import resnet18
from tests.support.graphs import model, normal
from ulpine.web.bundle import named_by_contents
from ulpine.web.chromium import launch_options
from ulpine.web.server import BLANK, Site

SIDE, WIDTH, CLASSES = 32, 8, 12
LABELS = [f"<b>class {number}</b>" for number in range(CLASSES)]
SQUEEZENET = f"""g (float[1,3,{SIDE},{SIDE}] image) => (float[1,{CLASSES}] logits) {{
    c = Conv<strides=[2,2]>(image, stem)   r = Relu(c)
    p = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(r)
    s = Conv(p, squeeze)   q = Relu(s)
    a = Conv(q, narrow)   b = Conv<pads=[1,1,1,1]>(q, wide)   j = Concat<axis=1>(a, b)   fire = Relu(j)
    d = Dropout(fire)   h = Conv(d, head)   k = Relu(h)   g = GlobalAveragePool(k)   logits = Flatten(g)
}}"""
AS_PNG = """async (values) => {
    const canvas = new OffscreenCanvas(40, 34);
    canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(values), 40), 0, 0);
    return [...new Uint8Array(await (await canvas.convertToBlob()).arrayBuffer())];
}"""
PIXELS = "() => [...document.getElementById('picture').getContext('2d').getImageData(0, 0, 32, 32).data]"


def scaled(*shape, seed):
    return normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def small_resnet():
    layers = {("conv1", "bn1"): (WIDTH, 3, 7, 7)}
    for block in (f"layer{layer}.{number}" for layer in (1, 2, 3, 4) for number in (0, 1)):
        layers |= {(f"{block}.conv{n}", f"{block}.bn{n}"): (WIDTH, WIDTH, 3, 3) for n in (1, 2)}
        layers[f"{block}.downsample.0", f"{block}.downsample.1"] = (WIDTH, WIDTH, 1, 1)
    weights = {"fc.weight": scaled(CLASSES, WIDTH, seed=0), "fc.bias": normal(CLASSES) / 10}
    for seed, ((conv, norm), shape) in enumerate(layers.items()):
        weights[f"{conv}.weight"] = scaled(*shape, seed=seed)
        for part, middle in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{part}"] = middle + normal(WIDTH, seed=seed + len(part)) / 10
    return resnet18(weights, SIDE)


def small_squeezenet():
    shapes = {"stem": (8, 3, 3, 3), "squeeze": (4, 8, 1, 1), "narrow": (8, 4, 1, 1), "wide": (8, 4, 3, 3)}
    shapes["head"] = (CLASSES, 16, 1, 1)
    return model(SQUEEZENET, **{name: scaled(*shape, seed=len(name)) for name, shape in shapes.items()})


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, closing(playwright.chromium.launch(**launch_options())) as opened:
        yield opened


@pytest.fixture(scope="module")
def page(browser):
    """One for all tests, since it keeps the kernels that it has compiled."""
    opened = browser.new_page()
    opened.set_default_timeout(300_000)
    return opened


@pytest.fixture
def serve():
    with ExitStack() as sites:
        yield lambda folder: sites.enter_context(closing(Site(folder))).url


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    proto = model("g (float[4,16] x) => (float[4,8] y) { a = MatMul(x, w)  y = Tanh(a) }", w=normal(16, 8) / 4)
    proto.graph.node[-1].output[0] = proto.graph.output[0].name = "<img src=x>"
    onnx.save(proto, folder / "a&amp;b.onnx")
    return ulpine.export_web(folder / "a&amp;b.onnx", folder / "site").folder


def verdict(page, url):
    page.goto(url)
    return page.wait_for_selector("body[data-verdict]").get_attribute("data-verdict"), page.inner_text("main")


@pytest.mark.parametrize("network", [small_resnet, small_squeezenet])
def test_the_classifier_agrees_with_the_native_engine(page, serve, tmp_path, network):
    build(network(), LABELS, tmp_path)
    page.goto(serve(tmp_path))
    picture = page.evaluate(AS_PNG, np.random.default_rng(0).integers(0, 256, 40 * 34 * 4).tolist())
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": bytes(picture)})
    page.wait_for_selector("#top li, #status.bad")
    shown = page.locator("#top span").all_inner_texts()

    pixels = np.reshape(page.evaluate(PIXELS), (1, SIDE, SIDE, 4))[..., :3] / 255
    image = ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2).astype(np.float32)
    logits = ulpine.Session(network(), on="wgpu").run({"image": image})["logits"][0]
    top = np.argsort(-logits, kind="stable")[:5]
    assert shown[::2] == [LABELS[number] for number in top], page.inner_text("main")
    np.testing.assert_allclose([float(text[:-1]) for text in shown[1::2]], 100 * softmax(logits)[top], atol=0.051)

    run = "async (image) => [...(await (await (await import('./model/player.js')).load()).run({ image })).logits]"
    np.testing.assert_allclose(page.evaluate(run, image.ravel().tolist()), logits, atol=1e-5 * np.abs(logits).max())

    page.set_input_files("#file", {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"no picture"})
    assert "cannot read notes.txt" in page.wait_for_selector("#status.bad").inner_text()


def test_a_healthy_device_is_sound_and_names_stay_text(page, serve, exported):
    found, text = verdict(page, serve(exported))
    assert found == "sound"
    for words in ("a&amp;b.onnx", "<img src=x>", "0 of 32", "a run (median of"):
        assert words in text


def test_todays_page_plays_a_stored_export(page, serve, exported, tmp_path):
    """data/format-1 was written by Ulpine 0.1.0, and must never be written again."""
    for folder in (exported, Path(__file__).parent / "data" / "format-1"):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    found, text = verdict(page, serve(tmp_path))
    assert (found, "0 of 8" in text) == ("sound", True), text


def test_outputs_of_any_rank_and_type_are_sound(page, serve, tmp_path):
    text = """g (float[5] x, float s) => (float total, float negated, int64 size, float16[5] half, bool[5] above) {
        total = ReduceSum<keepdims=0>(x)  negated = Neg(s)  size = Size(x)  half = Cast<to=10>(x)  above = Greater(x, s)
    }"""
    ulpine.export_web(model(text), tmp_path)
    found, shown = verdict(page, serve(tmp_path))
    assert found == "sound", shown


@pytest.mark.parametrize("fault", ["float16 weights", "a NaN"])
def test_a_small_fault_is_wrong(page, serve, exported, tmp_path, fault):
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.glob("weights-*")
    weights = np.fromfile(file, np.float32)
    if fault == "a NaN":
        weights[0] = np.nan
    else:
        weights[:] = weights.astype(np.float16)
    # Under its own name, the file passes for the exported one, and so the fault for the device's.
    renamed = named_by_contents("weights", weights.tobytes())
    weights.tofile(tmp_path / renamed)
    manifest = tmp_path / "model.json"
    manifest.write_text(manifest.read_text().replace(file.name, renamed))
    found, text = verdict(page, serve(tmp_path))
    assert found == "wrong"
    assert "and should be" in text


@pytest.mark.parametrize(
    ("pattern", "damage", "words"),
    [
        ("weights-*", lambda path: path.write_bytes(b"1234"), "has 4 bytes instead of"),
        ("weights-*", lambda path: path.write_bytes(path.read_bytes()[::-1]), "has changed since the export"),
        ("check-*", lambda path: path.write_bytes(bytes(path.stat().st_size)), "has changed since the export"),
        ("weights-*", lambda path: path.unlink(), "status 404"),
        ("check.json", lambda path: path.unlink(), "status 404"),
        ("model.json", lambda path: path.write_text(json.dumps({"format": 2})), "Export the model again"),
        ("check.json", lambda path: path.write_text(json.dumps({"format": 2})), "Export the model again"),
    ],
)
def test_a_damaged_folder_accuses_no_device(page, serve, exported, tmp_path, pattern, damage, words):
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    damage(next(tmp_path.glob(pattern)))
    found, text = verdict(page, serve(tmp_path))
    assert found == "undecided"
    assert words in text


def test_a_half_uploaded_export_accuses_no_device(page, serve, tmp_path):
    for op in ("Neg", "Exp"):
        ulpine.export_web(model(f"g (float[4] x) => (float[4] y) {{ y = {op}(x) }}"), tmp_path / op)
    shutil.copytree(tmp_path / "Exp", tmp_path / "Neg", dirs_exist_ok=True, ignore=shutil.ignore_patterns("check.json"))
    found, text = verdict(page, serve(tmp_path / "Neg"))
    assert found == "undecided"
    assert "belongs to another model" in text


def test_a_visitor_without_webgpu_or_a_server_is_told_what_to_do(browser, serve, exported):
    with closing(browser.new_page()) as bare:
        bare.add_init_script("delete Navigator.prototype.gpu")
        found, text = verdict(bare, serve(exported))
        assert found == "undecided"
        assert "This browser has no WebGPU. Try" in text
        bare.goto((exported / "index.html").as_uri())
        assert "http.server" in bare.wait_for_selector("#detail:has-text('https')").inner_text()


def test_the_player_checks_its_inputs_and_lets_runs_overlap(page, serve, tmp_path):
    text = """g (int64[3] ids, bool[3] unread) => (int64[3] y, int64[3] ids, float[2] w) { y = Add(ids, ids) }"""
    ulpine.export_web(model(text, w=np.float32([1.5, 2])), tmp_path)
    page.goto(serve(tmp_path) + BLANK)
    results = page.evaluate("""async () => {
        const model = await (await import("./player.js")).load();
        const unread = [true, false, true];
        const feeds = [
            { ids: new BigInt64Array([1n, -2n, 3n]), unread }, { ids: [1, 2], unread },
            { ids: [1, 2, 2 ** 31], unread }, { unread }, { ids: [1, 2, 3], unread, other: [] },
            { ids: new Int32Array([7, 8, 9]), unread },
        ];
        const plain = (outputs) => Object.values(outputs).map((values) => [...values]);
        return Promise.all(feeds.map((feed) => model.run(feed).then(plain, (error) => error.message)));
    }""")
    assert results == [
        [[2, -4, 6], [1, -2, 3], [1.5, 2]],
        'The input "ids" needs a flat array of 3 elements, for the shape [3].',
        'The input "ids" holds 2147483648, which does not fit in i32.',
        'The input "ids" is missing.',
        'The model has no input "other".',
        [[14, 16, 18], [7, 8, 9], [1.5, 2]],
    ]

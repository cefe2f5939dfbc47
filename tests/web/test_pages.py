"""Exported folders, as a visitor's browser sees them."""

import json
import shutil
import threading
from contextlib import ExitStack, closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect, sync_playwright
from scipy.special import expit, softmax

import ulpine
from examples.classifier.build import build
from examples.classifier.resnet18 import resnet18
from tests.support.graphs import model, normal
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
COUNTING_SUBMISSIONS = """globalThis.submissions = 0;
const { submit } = globalThis.GPUQueue?.prototype ?? {};
if (submit) GPUQueue.prototype.submit = function (...given) { submissions += 1; submit.apply(this, given); };"""
# A device that changes what it is handed. The weights are the only data that comes as a bare buffer.
SPOILING_WEIGHTS = """const { writeBuffer } = GPUQueue.prototype;
GPUQueue.prototype.writeBuffer = function (buffer, offset, data) {
    const spoilt = data instanceof ArrayBuffer ? new Float32Array(data).map((weight, at) => %s) : data;
    writeBuffer.call(this, buffer, offset, spoilt);
};"""


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 8 * 4] ^= 1  # the lowest of a float, which no bound could tell from rounding
    path.write_bytes(data)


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
    opened.add_init_script(COUNTING_SUBMISSIONS)
    return opened


@pytest.fixture
def serve():
    with ExitStack() as sites:
        yield lambda folder: sites.enter_context(closing(Site(folder))).url


class Caching(SimpleHTTPRequestHandler):
    """A static host that lets the browser keep every file, and may break off in the middle of the weights."""

    def guess_type(self, path):
        return "text/javascript" if path.endswith(".js") else super().guess_type(path)

    def end_headers(self):
        self.send_header("Cache-Control", "max-age=3600")
        super().end_headers()

    def copyfile(self, source, sink):
        mishap = "weights" in self.path and self.server.mishap
        sink.write(source.read(100 if mishap else -1))
        if mishap == "stalled":
            self.rfile.read()  # until the browser gives up

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Caching, directory=tmp_path.parent)) as server:
        server.url, server.mishap = f"http://127.0.0.1:{server.server_port}/{tmp_path.name}/", None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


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


def classified(page, url):
    """The labels and shares that the page shows for a picture, and that picture as [1, H, W, 3], from 0 to 1."""
    page.goto(url)
    picture = page.evaluate(AS_PNG, np.random.default_rng(0).integers(0, 256, 40 * 34 * 4).tolist())
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": bytes(picture)})
    page.wait_for_selector("#top li, #status.bad")
    shown = page.locator("#top span").all_inner_texts()
    assert shown, page.inner_text("main")
    pixels = np.reshape(page.evaluate(PIXELS), (1, SIDE, SIDE, 4))[..., :3] / 255
    return shown[::2], [float(text[:-1]) / 100 for text in shown[1::2]], pixels


@pytest.mark.parametrize("network", [small_resnet, small_squeezenet])
def test_the_classifier_agrees_with_the_native_engine(page, serve, tmp_path, network):
    build(network(), LABELS, tmp_path)
    labels, shares, pixels = classified(page, serve(tmp_path))
    image = ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2).astype(np.float32)
    logits = ulpine.Session(network(), on="wgpu").run({"image": image})["logits"][0]
    top = np.argsort(-logits, kind="stable")[:5]
    assert labels == [LABELS[number] for number in top]
    np.testing.assert_allclose(shares, softmax(logits)[top], atol=0.00051)

    run = "async (image) => [...(await (await (await import('./model/player.js')).load()).run({ image })).logits]"
    np.testing.assert_allclose(page.evaluate(run, image.ravel().tolist()), logits, atol=1e-5 * np.abs(logits).max())

    page.set_input_files("#file", {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"no picture"})
    assert "cannot read notes.txt" in page.wait_for_selector("#status.bad").inner_text()


def linear(shape, classes, last="Identity", kind="float"):
    text = f"g ({kind}[{shape}] x) => (float y) {{ c = Cast<to=1>(x) f = Flatten(c) a = MatMul(f, w) y = {last}(a) }}"
    return model(text, w=normal(3 * SIDE * SIDE, classes) / 16)


@pytest.mark.parametrize(("last", "function"), [("Softmax", softmax), ("LogSoftmax", softmax), ("Sigmoid", expit)])
def test_the_classifier_follows_the_models_layout_classes_and_last_node(page, serve, tmp_path, last, function):
    names = [f"class {number}" for number in range(1000)]
    build(linear(f"n,{SIDE},{SIDE},3", 1001, last), names, tmp_path, mean=(0.5,) * 3, std=(0.5,) * 3)
    labels, shares, pixels = classified(page, serve(tmp_path))
    expected = function((2 * pixels - 1).ravel() @ normal(3 * SIDE * SIDE, 1001) / 16)
    top = np.argsort(-expected)[:5]
    assert labels == [["background", *names][number] for number in top]
    np.testing.assert_allclose(shares, expected[top], atol=0.00051)


@pytest.mark.parametrize(
    ("shape", "classes", "kind", "words"),
    [
        (f"1,3,{SIDE},{SIDE}", 10, "float", "10 classes, and there are 12 labels"),
        (f"1,{SIDE},{SIDE},3", CLASSES, "float", "give --mean and --std"),
        (f"1,3,{SIDE},{SIDE}", CLASSES, "uint8", "takes uint8"),
        (f"1,{3 * SIDE * SIDE}", CLASSES, "float", "the page gives floats"),
    ],
)
def test_a_model_that_the_classifier_would_misread_is_refused(tmp_path, shape, classes, kind, words):
    with pytest.raises(ulpine.UsageError, match=words):
        build(linear(shape, classes, kind=kind), LABELS, tmp_path / "site")
    assert not (tmp_path / "site").exists()


@pytest.mark.parametrize("pattern", ["model/weights-*", "classifier.json"])
def test_a_damaged_classifier_gives_no_answer_until_it_is_built_again(page, serve, tmp_path, pattern):
    build(linear(f"1,3,{SIDE},{SIDE}", CLASSES), LABELS, tmp_path)
    flip_a_bit(file := next(tmp_path.glob(pattern)))
    page.goto(serve(tmp_path))
    expect(page.locator("#status.bad")).to_contain_text(file.name, timeout=60_000)
    expect(page.locator("#drop")).to_be_hidden()
    build(linear(f"1,3,{SIDE},{SIDE}", CLASSES), LABELS, tmp_path)
    page.get_by_role("button", name="Try again").click()
    page.wait_for_selector("#status:has-text('Ready')")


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


@pytest.mark.parametrize("fault", ["Math.f16round(weight)", "at ? weight : NaN"])
def test_a_small_fault_of_the_device_is_wrong(browser, serve, exported, fault):
    with closing(browser.new_page()) as faulty:
        faulty.add_init_script(SPOILING_WEIGHTS % fault)
        found, text = verdict(faulty, serve(exported))
    assert found == "wrong"
    assert "and should be" in text


def replace_text(old, new):
    def damage(path):
        text = path.read_text(encoding="utf-8")
        assert old in text
        path.write_text(text.replace(old, new), encoding="utf-8")

    return damage


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("pattern", "damage", "words"),
    [
        ("weights-*", cut_short, "bytes instead of"),
        ("weights-*", flip_a_bit, "has changed since the export"),
        ("check-*", flip_a_bit, "has changed since the export"),
        ("model.json", replace_text('"workgroups":[1,', '"workgroups":[0,'), "has changed since the export"),
        ("model.json", replace_text('"sha256"', '"sha257"'), "has changed since the export"),
        ("check.json", replace_text('"offset":0', '"offset":4'), "has changed since the export"),
        ("player.js", replace_text("Runs take turns", "Runs take turnz"), "has changed since the export"),
        ("model.json", cut_short, "is incomplete"),
        ("check.js", cut_short, "damaged"),
        ("player.js", Path.unlink, "missing"),
        ("weights-*", Path.unlink, "is missing (status 404)"),
        ("check.json", Path.unlink, "is missing (status 404)"),
        ("model.json", lambda path: path.write_text(json.dumps({"format": 2})), "Export the model again"),
        ("check.json", lambda path: path.write_text(json.dumps({"format": 2})), "Export the model again"),
    ],
)
def test_a_damaged_export_never_runs_and_recovers_once_restored(page, host, exported, tmp_path, pattern, damage, words):
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    damage(file := next(tmp_path.glob(pattern)))
    found, text = verdict(page, host.url)
    assert (found, file.name in text, words in text) == ("undecided", True, True), text
    assert page.evaluate("submissions") == 0
    page.wait_for_load_state("networkidle")
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    page.get_by_role("button", name="Try again").click()
    page.wait_for_selector("body[data-verdict=sound]", timeout=60_000)


@pytest.mark.parametrize(("mishap", "words"), [("cut", "did not arrive whole"), ("stalled", "stalled for 20 seconds")])
def test_a_broken_download_names_its_file_and_fits_a_phone(browser, host, exported, tmp_path, mishap, words):
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    host.mishap = mishap
    with closing(browser.new_page(viewport={"width": 390, "height": 700})) as phone:
        phone.clock.install()
        phone.goto(host.url)
        while not phone.locator("body[data-verdict]").count():
            phone.clock.run_for(5000 * phone.locator("#headline:has-text('Downloading')").count())
        expect(phone.locator("#detail")).to_contain_text(f"{next(tmp_path.glob('weights-*')).name} {words}")
        assert phone.evaluate("document.documentElement.scrollWidth") == 390
        host.mishap = None
        phone.get_by_role("button", name="Try again").click()
        phone.wait_for_selector("body[data-verdict=sound]", timeout=60_000)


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

"""An image classifier will not load in the browser, whose compiler rejects the constant that max pooling starts from.

Printing nine fixed decimals cures that, and breaks the random numbers. The tuner fails where there is no home folder,
and one backend cannot leave padding out of an average. No test in CI runs a browser.
"""

import json
from contextlib import closing
from pathlib import Path

import onnx
import pytest
from playwright.sync_api import sync_playwright

import ulpine
from benchmarks import planting
from benchmarks.mutations import decimals
from tests.stories.models import classifier
from tests.stories.support import Gpu, alarms, ask, blamed, unwrapped
from ulpine.web.bundle import as_json
from ulpine.web.chromium import launch_options
from ulpine.web.server import Site


@pytest.fixture
def visit():
    """Opens a folder's page in Chromium, and gives its verdict and its text."""
    with sync_playwright() as playwright, closing(playwright.chromium.launch(**launch_options())) as browser:

        def visit(folder):
            with closing(Site(folder)) as site, closing(browser.new_page()) as page:
                page.goto(site.url)
                body = page.wait_for_selector("body[data-verdict]", timeout=300_000)
                return body.get_attribute("data-verdict"), unwrapped(page.inner_text("main"))

        yield visit


def test_ci_can_judge_the_model_in_a_real_browser():
    onnx.save(classifier(), "model.onnx")
    answer = ask("check model.onnx --on browser")
    (result,) = answer.json["results"]
    assert (answer.code, result["coverage"]["judged"], result["on_cpu"]) == (0, 5, [])
    assert "Chromium" in answer.text


def test_the_demo_loads_and_with_the_storys_constant_it_names_the_node(visit):
    folder = ulpine.export_web(classifier(), "site").folder
    assert visit(folder)[0] == "sound"

    manifest = folder / "model.json"
    kernels = manifest.read_text(encoding="utf-8")
    as_written_then = json.loads(kernels.replace("from_bits(0xff800000u)", "(-3.40282347e+38f)"))
    del as_written_then["sha256"]
    manifest.write_bytes(as_json(as_written_then))
    verdict, text = visit(folder)
    assert verdict == "undecided"
    assert "max_pool" in text
    assert "cannot be represented as 'f32'" in text


def test_the_cure_that_breaks_random_numbers_is_caught():
    """Nine decimals print the story's scale, 2⁻³², as zero. Six do the same to the engine's 2⁻²⁴."""
    assert ulpine.doctor(Gpu(), only="random").verdict == "sound"
    with decimals(6)("RandomUniform"), decimals(6)("RandomNormal"), decimals(6)("Bernoulli"):
        checkup = ulpine.doctor(Gpu(), only="random")
    assert {case.partition(":")[0] for case in alarms(checkup)} == {"RandomUniform", "RandomNormal", "Bernoulli"}
    failed = {(o.group, test.name) for o in checkup.outcomes for test in o.statistics if not test.passes}
    assert failed >= {
        ("Bernoulli", "mean"),
        ("Bernoulli", "runs for each draw"),
        ("RandomUniform", "share in the worst of 16 bins"),
        *(("RandomNormal", f"share within {k}σ") for k in (1, 2, 3)),
    }


def test_tuning_works_without_a_home_folder(monkeypatch):
    Path("home").write_text("a file, so that nothing can be made below it")
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    onnx.save(classifier(), "model.onnx")
    assert ask("check model.onnx --on wgpu,tune=on").code == 0


def test_an_average_that_counts_its_padding_is_told_in_those_words():
    with planting.attributes(lambda attrs: attrs | {"count_include_pad": 1})("AveragePool"):
        report = ulpine.check(classifier(), Gpu())
    assert blamed(report) == [("wrong", ["average_pool"])]
    assert "padding" in report.findings[0].cause

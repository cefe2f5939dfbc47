"""The HTML report, in a real Chromium."""

from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import ulpine
from tests.support.backends import Stepped, faulty, fused, named, narrow_step, scaled, shifted_row
from tests.support.judging import around, convnet, judge
from ulpine.judge.results import NodeResult, Place, TensorView
from ulpine.numerics.formats import BFLOAT16
from ulpine.web.chromium import launch_options

ODD = "</script><img src=x onerror=alert(1)>\"'&amp;{{7*7}}"
ROWS = ".nodes tbody tr"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(**launch_options())


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page from a file, offline. An error, a dialog or a request for anything else fails the test."""
    page = browser.new_page(offline=True, has_touch=True)
    file, events = tmp_path / "report.html", []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happened: events.append(happened))
    page.on("request", lambda request: request.url.partition("#")[0] == file.as_uri() or events.append(request))

    def opened(html, width=1280, fragment=""):
        file.write_text(html, encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 720})
        page.goto(file.as_uri() + fragment)
        return page

    yield opened
    page.close()
    assert not events


@pytest.fixture(scope="module")
def wrong():
    return judge(convnet(), faulty(named("c2"), shifted_row))


def test_a_finding_is_told_and_drawn(show, wrong):
    page = show(ulpine.Report((wrong,)).to_html())
    assert page.inner_text("body").startswith("wrong model on stepped")
    expect(page.locator(".finding")).to_contain_text("wrong only in row 7")
    assert page.locator(".around .op").all_text_contents() == ["Conv", "Relu", "Conv", "Add", "Relu"]
    expect(page.locator(".around .culprit .name")).to_have_text("c2")

    boxes = "paths => paths.map(path => [path.getBBox().y, path.getBBox().height])"
    assert set(map(tuple, page.locator(".heat svg").first.locator("path").evaluate_all(boxes))) == {(7, 1)}
    (dot,), (bars,), (healthy,) = (
        page.locator(s).evaluate_all(boxes) for s in (".own.wrong", ".allowance", ".own.sound")
    )
    assert dot[0] < bars[0] < healthy[0]

    expect(page.locator(ROWS).first).to_contain_text("c2")
    plot = page.locator(".plot")
    plot.click(position={"x": plot.bounding_box()["width"] * 0.55, "y": 20})
    expect(page.locator(ROWS)).to_contain_text(["c3"])


def test_it_fits_a_phone_and_follows_the_theme(show, wrong):
    page = show(ulpine.Report((replace(wrong, model="long" * 40), wrong)).to_html())
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_ten_thousand_nodes_are_all_searched_and_sorted_but_few_are_drawn(show, wrong):
    nodes = [
        NodeResult(Place(f"n{i}", f"n{i}", "Add", i), "sound", (1,), "float32", i / 2e4, 1e-7) for i in range(10_000)
    ]
    nodes[5] = replace(nodes[5], score=None)
    nodes[7000] = replace(nodes[7000], score=float("inf"), own_error=float("inf"), accumulated_error=float("nan"))
    page = show(ulpine.Report((replace(wrong, findings=(), nodes=tuple(nodes)),)).to_html())
    assert page.evaluate("document.querySelectorAll('*').length") < 2000
    names = page.locator(f"{ROWS} td:nth-child(2)")
    page.get_by_role("button", name="score").click()
    assert names.all_text_contents()[:2] == ["n7000", "n9999"]
    page.get_by_role("button", name="score").click()
    expect(names.first).to_have_text("n0")
    names.last.scroll_into_view_if_needed()
    expect(names).to_have_count(200)
    page.get_by_role("searchbox").fill("add N9876")
    expect(names).to_have_text(["n9876"])


def test_names_stay_text_also_in_a_notebook(show, wrong):
    name = ODD + "\u202e\udcff"
    place = Place(name, name, name, 2)
    finding = wrong.findings[0]
    maps = tuple(replace(errors, tensor=name) for errors in finding.maps)
    result = replace(
        wrong,
        model=name,
        backend=name,
        findings=(replace(finding, places=(place,), cause=name, repro=name, maps=maps),),
        nodes=tuple(replace(node, place=place, note=name) if node.place.index == 2 else node for node in wrong.nodes),
        outputs=(replace(wrong.outputs[0], name=name),),
        views=(TensorView(name, "input", name, (), name, name, name),),
    )
    frame = show(ulpine.Report((wrong, result))._repr_html_()).frame_locator("iframe")
    frame.locator(".grid a").last.click()
    opened = frame.locator("#result-2")
    expect(opened.locator(f"{ROWS} td:nth-child(2)").first).to_have_text(ODD + r"\u202e\udcff")
    expect(opened.locator(".finding h2")).to_contain_text(ODD + r"\u202e\udcff")
    expect(frame.locator("img")).to_have_count(0)


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize(("status", "score"), [("wrong", 30.0), ("sound", 0.9)])
def test_the_worst_node_is_named_and_a_tap_selects_exactly_it(show, wrong, width, status, score):
    nodes = [NodeResult(Place(f"n{i}", f"n{i}", "Add", i), "sound", (1,), "float32", 0.1, 1e-7) for i in range(700)]
    nodes[3] = replace(nodes[3], place=Place("n41/first", "n41/first", "Add", 3))
    nodes[41] = replace(nodes[41], status=status, score=score, own_error=1e-5)
    findings = (replace(wrong.findings[0], places=(nodes[41].place,), links=()),) * (status == "wrong")
    page = show(ulpine.Report((replace(wrong, findings=findings, nodes=tuple(nodes)),)).to_html(), width)
    expect(page.locator(".depth figcaption a")).to_have_text("n41")
    ring = page.locator(".plot .ring")
    ring.tap(position={"x": 13, "y": 7})
    expect(page.locator(f"{ROWS} td:nth-child(2)")).to_have_text(["n41"])
    for column in (2, 3, 4):
        expect(page.locator(f"{ROWS} td:nth-child({column})")).to_be_in_viewport(ratio=0.95)
    page.go_back()
    expect(page.locator(".nodes output")).to_have_text("700 of 700")
    expect(ring).to_be_in_viewport()


def overflowing():
    return around("s = Mul(a, big)\n b = Exp(s)", big=np.float32(1000))


@pytest.mark.parametrize(
    ("model", "backend", "cells", "words"),
    [
        (convnet, lambda: faulty(fused("c1", "r1"), scaled), ["c1", "n/a", "wrong"], "wrong as one of a group"),
        (overflowing, lambda: faulty(named(), scaled), ["b", "n/a", "model-fault"], "model-fault"),
        (convnet, lambda: Stepped(lambda call, _: narrow_step(BFLOAT16)(call)), ["imprecise"], "allowance of bf16"),
    ],
    ids=["fusion", "overflow", "bf16"],
)
def test_chart_table_and_finding_agree(show, model, backend, cells, words):
    result = judge(model(), backend())
    page = show(ulpine.Report((result,)).to_html())
    expect(page.locator(ROWS).first.locator("td")).to_contain_text(cells)
    expect(page.locator(ROWS).first).to_contain_text(words)
    assert page.inner_text(".depth figcaption a") in result.findings[0].nodes
    expect(page.locator(".plot .ring")).to_have_class(f"ring {result.verdict}")
    assert ("allowance of bf16" in page.inner_text(".depth .legend")) == (result.verdict == "imprecise")


def test_addresses_and_back_work_as_on_any_page(show, wrong):
    report = ulpine.Report(tuple(replace(wrong, model=f"m{number}") for number in range(1, 14)))
    page = show(report.to_html(), fragment="#result-12")
    expect(page.locator("#result-12 .finding h2")).to_be_in_viewport()
    page.locator(".grid a").nth(4).click()
    expect(page.locator("#result-5 .finding h2")).to_be_in_viewport()
    page.go_back()
    assert page.url.endswith("#result-12")
    expect(page.locator("#result-12 .finding h2")).to_be_in_viewport()
    page.evaluate("location.hash = '#result-7-node-3'")
    expect(page.locator(f"#result-7 {ROWS} td:nth-child(2)")).to_have_text(["c2"])


@pytest.fixture(scope="module")
def checkup():
    return ulpine.doctor([faulty(lambda node, graph: node.op == "Tanh", scaled)], only="layers")


@pytest.mark.parametrize("width", [390, 1280])
def test_a_search_for_an_operator_lists_its_failing_cases_first(show, checkup, width):
    """As in a fusion's case, nothing but the nodes tells that the failing one has a Tanh."""
    renamed = [replace(o, group="block", case="gated") if o.status == "wrong" else o for o in checkup.outcomes]
    page = show(replace(checkup, outcomes=tuple(renamed)).to_html(), width)
    page.get_by_role("searchbox").fill("Tanh")
    expect(page.locator(".cases tbody tr:visible th").first).to_have_text("layers/gated")
    expect(page.locator(".suite tbody tr:visible th").first).to_have_text("block")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    page.get_by_role("searchbox").fill("nothing like it")
    expect(page.locator("#no-cases")).to_be_visible()


def test_the_keyboard_goes_on_from_where_a_square_led(show, checkup):
    page = show(checkup.to_html())
    page.locator(".case.wrong").press("Enter")
    expect(page.locator("#fault-1 summary")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.get_by_role("searchbox")).to_be_focused()


def test_the_doctors_grid_leads_to_its_findings(show, checkup):
    page = show(checkup.to_html())
    assert page.inner_text("body").startswith("wrong 1 distinct finding")
    expect(page.locator(".case")).to_have_count(len(checkup.outcomes))
    page.get_by_role("searchbox").fill("wrong")
    expect(page.locator(".suite tbody tr:visible th")).to_have_text(["Tanh"])
    page.locator(".finding summary").click()
    page.locator(".case.wrong").click()
    expect(page.locator(".finding .heat")).to_be_visible()
    assert "no verdict" in show(replace(checkup, outcomes=()).to_html()).inner_text("h1")
    assert f"| layers | {len(checkup.outcomes) - 1} of {len(checkup.outcomes)} sound |" in checkup.to_markdown()

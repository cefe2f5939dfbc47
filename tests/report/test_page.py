"""The HTML report, in a real Chromium."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

import ulpine
from tests.support.backends import faulty, named, scaled, shifted_row
from tests.support.judging import convnet, judge
from ulpine.judge.results import NodeResult, Place, TensorView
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
    page = browser.new_page(offline=True)
    file, events = tmp_path / "report.html", []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happened: events.append(happened))
    page.on("request", lambda request: request.url == file.as_uri() or events.append(request))

    def opened(html):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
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


def test_the_doctors_grid_leads_to_its_findings(show):
    checkup = ulpine.doctor([faulty(lambda node, graph: node.op == "Tanh", scaled)], only="layers")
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

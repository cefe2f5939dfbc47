"""What the prose points at exists: pages, headings, files, commands and options."""

import re
from functools import cache

import pytest

from tests.docs.commands import Command, require_valid
from tests.docs.pages import PAGES, ROOT, anchors, links, spans
from ulpine.cli import app

pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def paths():
    """Of every file and folder of the project, each with a slash in front, and a folder's with one behind."""
    tops = (ROOT / top for top in ("src", "tests", "benchmarks", "examples", "scripts", "docs"))
    found = (path for top in tops for path in (top, *top.rglob("*")) if "__pycache__" not in path.parts)
    return [f"/{path.relative_to(ROOT).as_posix()}{'/' * path.is_dir()}" for path in found]


@pages
def test_links_lead_somewhere(page):
    for link in links(page):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


@pages
def test_source_files_and_folders_exist(page):
    for span in spans(page):
        if re.fullmatch(r"[\w/]+/\w+\.py|(src|tests|ulpine/\w+)/[\w/]+/", span):
            assert any(path.endswith(f"/{span}") for path in paths()), span


@pages
def test_commands_in_the_prose_are_valid(page):
    for span in spans(page):
        if re.match(r"(ulpine|python|pip|pytest|make) ", span):
            require_valid(Command.of(span))


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {ROOT / link.partition("#")[0] for link in links(readme)}


@pytest.mark.parametrize("name", app.commands)
def test_every_option_is_in_the_docs(name):
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    options = [option for parameter in app.commands[name].params for option in parameter.opts if option[0] == "-"]
    assert [option for option in options if not re.search(rf"{option}\b", manual)] == []

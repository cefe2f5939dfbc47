"""The README and the pages of docs/, taken apart into blocks, spans of code, links and headings."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
_NOT_RUN = re.compile(r"<!-- not run: (.+) -->")


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    heading: str
    language: str
    text: str
    excuse: str  # why CI cannot run it, from a comment `<!-- not run: REASON -->` just above

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def extends_ulpine(self):
        return self.language == "python" and self.heading.startswith("Adding ")


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def _inline(page, kind):
    return [child for token in _tokens(page) for child in token.children or () if child.type == kind]


def _blocks_of(page):
    heading, tokens = "", _tokens(page)
    for before, token in pairwise(tokens):
        if before.type == "heading_open":
            heading = token.content
        elif token.type == "fence":
            marked = _NOT_RUN.match(before.content)
            yield Block(page, token.map[0] + 1, heading, token.info, token.content, marked[1] if marked else "")


def blocks(*languages):
    return [block for page in PAGES for block in _blocks_of(page) if not languages or block.language in languages]


def spans(page):
    return [token.content for token in _inline(page, "code_inline")]


def links(page):
    return [
        *(token.attrs["href"] for token in _inline(page, "link_open")),
        *(token.attrs["src"] for token in _inline(page, "image")),
        *re.findall(r'<img src="([^"]+)"', page.read_text(encoding="utf-8")),
    ]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = _tokens(page)
    headings = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

"""Reading a JSON report back. data/format-1.json was written by Ulpine 0.1.0, and must never be written again."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from ulpine import Report, UsageError

SAMPLE = (Path(__file__).parent / "data" / "format-1.json").read_text()


def test_a_stored_report_reads_back_whole():
    report = Report.from_json(SAMPLE)
    assert [result.verdict for result in report.results] == ["wrong", "undecided"]
    (finding,) = report.results[0].findings
    assert (finding.nodes, finding.maps[0].rows[1], finding.links) == (["b"], "..!.", ((0, 1), (1, 2)))
    assert report.results[0].nodes[1].score == math.inf
    assert Report.from_json(report.to_json()) == report


def test_every_stored_key_is_still_written():
    """Reading alone would pass over a field that was renamed and has a default."""

    def leaves(value, path=()):
        if not isinstance(value, dict | list):
            return {(path, value)}
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, inner in entries if key != "ulpine" for leaf in leaves(inner, (*path, key))}

    assert leaves(json.loads(SAMPLE)) <= leaves(json.loads(Report.from_json(SAMPLE).to_json()))


def test_keys_may_come_and_go_within_a_format():
    document = json.loads(SAMPLE)
    document["results"][0]["added later"] = 1
    del document["results"][0]["findings"][0]["maps"]
    assert Report.from_json(json.dumps(document)).findings[0].maps == ()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        SAMPLE[:500],
        '{"format": 1, "results": []}',
        SAMPLE.replace('"format": 1', '"format": 2'),
        SAMPLE.replace('"Infinity"', "9" * 400),
        SAMPLE.replace('"findings"', '"lost"'),
        SAMPLE.replace('"wrong"', '"fine"'),
        SAMPLE.replace('"allowed": false', '"allowed": "no"'),
    ],
    ids=len,
)
def test_a_damaged_report_is_refused_rather_than_read_as_sound(text):
    with pytest.raises(UsageError):
        Report.from_json(text)


@pytest.mark.parametrize("name", ["a|b`c``<img src=x>\n# [d](e) **f** @g", "`", "a\\|b"])
def test_names_stay_text_in_markdown(name):
    def tags(name):
        result = Report.from_json(SAMPLE).results[0]
        finding = replace(result.findings[0], cause=name, evidence=(name,), repro=name)
        text = Report((replace(result, model=name, backend=name, findings=(finding,)),)).to_markdown()
        blocks = MarkdownIt("commonmark").enable("table").parse(text)
        return [token.type for block in blocks for token in (block, *(block.children or ()))]

    assert tags(name) == tags("plain")
    assert "table_open" in tags(name)

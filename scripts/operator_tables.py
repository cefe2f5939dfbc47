"""Rewrites the generated parts of docs/operators.md. Run it from the repository's root:

python -m scripts.operator_tables
"""

import re
from collections import defaultdict
from pathlib import Path

import onnx

from tests.support.conformance import EXCUSES, outcomes
from ulpine.ops import records

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"


def table(heads, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (heads, ["---"] * len(heads), *rows))


def names(ops):
    return ", ".join(sorted(ops))


def native_operators():
    families = defaultdict(lambda: defaultdict(list))
    domains = sorted({record.domain for record in records().values()})
    for record in records().values():
        families[record.reference.__module__.removeprefix("ulpine.ops.").replace(".", "/")][record.domain].append(
            record.op
        )
    heads = ("File in `ops/`", *(domain or "ONNX" for domain in domains))
    rows = [(f"`{family}.py`", *(names(ops[domain]) for domain in domains)) for family, ops in sorted(families.items())]
    return f"{len(records())} operators have a record.\n\n" + table(heads, rows)


def fallback_operators():
    domains = defaultdict(set)
    for schema in onnx.defs.get_all_schemas():
        if (schema.domain, schema.name) not in records():
            domains[schema.domain or "ai.onnx"].add(schema.name)
    return table(("Domain", "Without a record"), [(domain, names(ops)) for domain, ops in sorted(domains.items())])


def node_tests():
    agreeing = [outcome for outcome in outcomes().values() if not outcome.difference]
    native = sum(outcome.native for outcome in agreeing)
    summary = (
        f"The reference agrees with **{len(agreeing):,} of the {len(outcomes()):,}** node tests of onnx "
        f"{onnx.__version__}, {native:,} of them through records alone. These are the rest."
    )
    rows = []
    for excuse in EXCUSES:
        missed = [name for name, outcome in outcomes().items() if outcome.difference and excuse.covers(name)]
        if missed:
            rows.append((f"`{min(missed, key=len)}`", len(missed), excuse.reason))
    return summary + "\n\n" + table(("Tests like", "Count", "Why"), rows)


def refreshed(page):
    """The page with new text between each part's two comments."""
    for part in (native_operators, fallback_operators, node_tests):
        start, end = f"<!-- {part.__name__} -->\n", f"<!-- /{part.__name__} -->"
        before, _, after = re.split(f"{start}(.*?){end}", page, flags=re.DOTALL)
        page = f"{before}{start}{part()}\n{end}{after}"
    return page


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text("utf-8")), "utf-8")

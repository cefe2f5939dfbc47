"""A node that makes no sense is refused with a reason, while a bug in a record stays a bug."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from tests.support.allowances import call_in, name_of, single
from tests.support.calls import f32
from ulpine.errors import NoReferenceError
from ulpine.graph.cases import case_graphs
from ulpine.ops import compute, records

WITH_CASES = [record for record in records().values() if record.cases]


def with_operand(call, index, value):
    return replace(call, values=[value if at == index else x for at, x in enumerate(call.values)])


@pytest.mark.parametrize("record", WITH_CASES, ids=name_of)
def test_a_missing_part_or_a_sequence_is_refused_or_computed(record):
    for graph, feed in case_graphs(record, 0):
        call = call_in(graph, feed)
        for index, x in enumerate(call.values):
            with suppress(NoReferenceError):
                compute(with_operand(call, index, None))
            if x is not None and record.op not in ("Identity", "Loop"):
                with pytest.raises(NoReferenceError, match=f"input {index} is a sequence, not a tensor"):
                    compute(with_operand(call, index, [x]))
        for name in call.node.attrs:
            attrs = {key: value for key, value in call.node.attrs.items() if key != name}
            for changed in (attrs, {**attrs, name: 1}, {**attrs, name: ["text"]}):
                with suppress(NoReferenceError):
                    compute(replace(call, node=replace(call.node, attrs=changed)))


@pytest.mark.parametrize(("op", "domain"), [("Add", ""), ("FusedMatMul", "com.microsoft")])
def test_a_missing_operand_is_named(op, domain):
    with pytest.raises(NoReferenceError, match=f"{op} does not accept its operands: input 1 is missing"):
        compute(call_in(*single(op, f32(1), None, domain=domain)))


def test_a_tensor_where_a_sequence_belongs_is_refused():
    with pytest.raises(NoReferenceError, match="input 0 is a tensor, not a sequence"):
        compute(call_in(*single("SequenceLength", f32(1))))


def test_a_bug_in_a_record_is_not_taken_for_bad_operands(monkeypatch):
    monkeypatch.setitem(records(), ("", "Abs"), replace(records()["", "Abs"], reference=lambda call: call[0].shap))
    with pytest.raises(AttributeError):
        compute(call_in(*single("Abs", np.ones(2))))

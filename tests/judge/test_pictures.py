"""The data from which a finding is drawn."""

import numpy as np
import pytest

from tests.support.backends import editing, faulty, fused, named, scaled, shifted_row
from tests.support.graphs import graph
from tests.support.judging import convnet, judge


def links_of(result):
    names = [node.place.name for node in result.nodes]
    return {(names[source], names[reader]) for source, reader in result.findings[0].links}


def test_a_shifted_row_is_one_row_of_the_map():
    result = judge(convnet(), faulty(named("c2"), shifted_row))
    plane, channels = result.findings[0].maps
    assert (plane.tensor, plane.shape, plane.axes, channels.axes) == ("c2", (1, 24, 14, 14), (2, 3), (1,))
    assert [index for index, row in enumerate(plane.rows) if row != "." * 14] == [7]
    assert links_of(result) == {("c1", "r1"), ("r1", "c2"), ("c2", "s"), ("r1", "s"), ("s", "r2")}


def test_a_node_is_over_its_allowance_exactly_when_it_is_wrong():
    nodes = [node for node in judge(convnet(), faulty(named("c2"), scaled)).nodes if node.allowance is not None]
    assert [node.place.name for node in nodes if node.own_error > node.allowance] == ["c2"]


@pytest.mark.parametrize("shape", [(), (1,), (1000,), (3, 301, 203), (2, 1, 5, 1)])
def test_one_bad_element_is_never_lost(shape):
    @editing
    def last_is_nan(y):
        y.reshape(-1)[-1] = np.nan

    kind = f"float{list(shape) or ''}"
    result = judge(graph(f"g ({kind} x) => ({kind} y) {{ y = Tanh(x) }}"), faulty(named("y"), last_is_nan))
    assert result.findings[0].maps
    for errors in result.findings[0].maps:
        cells = "".join(errors.rows)
        assert cells == "!".rjust(len(cells), ".")
        assert len(cells) <= 64 * 64


def test_a_group_is_drawn_whole():
    result = judge(convnet(), faulty(fused("c3", "t"), scaled))
    assert links_of(result) == {("r2", "c3"), ("c3", "t"), ("t", "p")}


def test_a_wrong_shape_has_no_map():
    model = graph("g (float[4,4] x) => (float[4,4] y) { y = Tanh(x) }")
    (finding,) = judge(model, faulty(named("y"), editing(lambda y: y[:2]))).findings
    assert (finding.verdict, finding.maps) == ("wrong", ())

import numpy as np
import pytest

from tests.support.graphs import graph, normal
from ulpine.graph.evaluate import evaluate
from ulpine.graph.variants import other_values


@pytest.mark.parametrize("seed", range(5))
def test_other_values_change_the_data_and_keep_what_steers(seed):
    model = graph(
        """g (float[2,6] x, int64[2] shape, int64[1,1] token, int64[2] lengths, float[2] scales) => (y, z, w) {
            rooted = Sqrt(x)  half = Abs(shape)  y = Reshape(rooted, half)
            z = Gather(table, token)  w = Resize(x, , scales) }""",
        table=normal(5, 3),
    )
    feed = {"x": np.abs(normal(2, 6, seed=seed)), "shape": np.int64([3, 4]), "token": np.int64([[seed]])}
    feed |= {"lengths": np.int64([6, 2]), "scales": np.float32([1, 2])}
    other = other_values(model, feed, seed)
    assert [name for name in feed if not np.array_equal(feed[name], other[name])] == ["x", "token"]
    assert all((other[name].shape, other[name].dtype) == (value.shape, value.dtype) for name, value in feed.items())
    assert other["x"].sum() != pytest.approx(feed["x"].sum())
    assert all(np.isfinite(value).all() for value in evaluate(model, other).values())


@pytest.mark.parametrize("value", [np.float32(2), np.zeros(3, np.float16), np.float64([0, -np.inf, 0])])
def test_constant_floats_change_too(value):
    model = graph("g (x) => (y) { y = Neg(x) }")
    assert not np.array_equal(other_values(model, {"x": np.asarray(value)}, 0)["x"], value)


def test_a_feed_without_data_has_no_other_values():
    model = graph("g (int64[2] shape) => (y) { y = ConstantOfShape(shape) }")
    assert other_values(model, {"shape": np.int64([2, 3])}, 0) is None


@pytest.mark.parametrize("value", [np.int64([5]), np.int64([0]), np.ones((1, 8), np.int64), np.ones((1, 8), bool)])
def test_a_time_step_and_a_mask_without_padding_change_too(value):
    model = graph("g (x) => (y) { y = Cast<to=1>(x) }")
    assert not np.array_equal(other_values(model, {"x": value}, 0)["x"], value)

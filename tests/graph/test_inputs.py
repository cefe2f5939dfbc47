import numpy as np
import pytest

from tests.support.graphs import graph, normal
from ulpine.errors import UsageError
from ulpine.graph.evaluate import evaluate
from ulpine.graph.inputs import make_feed


def taking(declarations, body="", **weights):
    return graph(f"g ({declarations}) => (float y) {{ y = Constant<value_float=1.0>() {body} }}", **weights)


def shapes_of(model, **arguments):
    return {name: value.shape for name, value in make_feed(model, **arguments)[0].items()}


def encoder():
    return taking(
        "int64[batch,length] input_ids, int64[batch,length] attention_mask, int64[batch,length] token_type_ids",
        """flat = Reshape(input_ids, minus_one)  narrow = Cast<to=6>(flat)
        table = DequantizeLinear(words, scale)  a = Gather(table, narrow)  b = Gather(types, token_type_ids)""",
        minus_one=[-1],
        words=np.ones((5, 40), np.int8),
        scale=np.float32(1),
        types=normal(2, 40),
    )


def test_an_encoder_gets_ids_inside_its_table_a_padded_mask_and_two_segments():
    feed, phrases = make_feed(encoder())
    assert set(feed["input_ids"].flat) == set(range(5))
    assert feed["attention_mask"].tolist() == [[1] * 28 + [0] * 4]
    assert feed["token_type_ids"].tolist() == [[0] * 16 + [1] * 16]
    assert phrases[0] == "input_ids int64[1, 32]: made up (ids below 5), seed 0"


def test_the_table_is_found_inside_a_branch():
    branches = """z = If(c) <then_branch = a () => (float p) { p = Gather<axis=1>(table, ids) },
        else_branch = b () => (float q) { q = Identity(table) }>"""
    feed, _ = make_feed(taking("bool c, int64[100] ids", branches, table=normal(50, 3)))
    assert set(feed["ids"]) == {0, 1, 2}


@pytest.mark.parametrize(("total", "new"), [("total_sequence_length", 32), ("past_sequence_length + 1", 1)])
def test_a_decoder_gets_a_mask_and_positions_that_follow_its_past(total, new):
    model = taking(
        f'int64[batch,"{total}"] attention_mask, int64[batch,sequence_length] input_ids,'
        "int64[batch,sequence_length] position_ids, float[batch,2,past_sequence_length,4] past_key"
    )
    feed, _ = make_feed(model)
    assert feed["past_key"].shape == (1, 2, 8, 4)
    assert feed["attention_mask"].tolist() == [[1] * (8 + new)]
    assert feed["position_ids"].tolist() == [list(range(8, 8 + new))]


@pytest.mark.parametrize(
    ("declaration", "body", "shape"),
    [
        ("float[n,c,h,w] x", "", (1, 3, 224, 224)),
        ("float[?,?,?,3] x", "", (1, 224, 224, 3)),
        ("float[n,c,h,w] x", "z = Conv<group=2>(x, kernel)", (1, 10, 224, 224)),
        ("float[n,t,k] x", "z = MatMul(x, matrix)", (1, 32, 7)),
        ("float[n,k] x", "z = Gemm<transB=1>(x, matrix)", (1, 9)),
        ("float[n,samples] x", "", (1, 16000)),
        ('float[n,t,"2*t + 1"] x', "", (1, 32, 65)),
    ],
)
def test_open_axes_get_sensible_sizes(declaration, body, shape):
    assert shapes_of(taking(declaration, body, kernel=normal(2, 5, 1, 1), matrix=normal(7, 9))) == {"x": shape}


@pytest.mark.parametrize("text", ["2x5", "2,5", "(2, 5)", "2 X 5", "[2 5]", "2×5", [2, 5]])
def test_one_shape_settles_the_axes_that_share_its_names(text):
    assert set(shapes_of(encoder(), shapes={"input_ids": text}).values()) == {(2, 5)}


def test_an_axis_can_be_sized_by_name_or_by_a_given_input():
    assert set(shapes_of(encoder(), shapes={"batch": 3}).values()) == {(3, 32)}
    assert set(shapes_of(encoder(), given={"attention_mask": np.ones((2, 7), np.int64)}).values()) == {(2, 7)}
    assert shapes_of(taking("float[n] x"), shapes={"": "4"}) == {"x": (4,)}


def test_the_seed_alone_decides_each_input():
    model = taking("float[4] a, float[4] b")
    first = make_feed(model, seed=1)[0]
    assert np.array_equal(make_feed(model, {"a": normal(4)}, seed=1)[0]["b"], first["b"])
    assert not np.array_equal(make_feed(model, seed=2)[0]["b"], first["b"])
    assert not np.array_equal(first["a"], first["b"])


@pytest.mark.parametrize("op", ["Log", "Sqrt", "Acos", "Acosh", "Atanh"])
def test_made_inputs_do_not_themselves_cause_nan(op):
    model = graph(f"g (float[99] x) => (float[99] y) {{ t = Identity(x)  y = {op}(t) }}")
    assert np.isfinite(evaluate(model, make_feed(model)[0])["y"]).all()


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "double", "uint8", "int4", "int32", "bool", "string"])
@pytest.mark.parametrize("shape", ["", "[0]", "[2,3]"])
def test_every_type_is_made_as_declared(kind, shape):
    model = taking(f"{kind}{shape} x")
    value = make_feed(model)[0]["x"]
    assert (value.dtype, value.shape) == (model.inputs[0].dtype, model.inputs[0].shape)


def test_a_sequence_is_made():
    feed, _ = make_feed(taking("seq(float[n,4]) x"))
    assert [element.shape for element in feed["x"]] == [(2, 4)] * 3


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        (encoder(), {"shapes": {"ids": "1x8"}}, "no input 'ids'"),
        (encoder(), {"shapes": {"": "1x8"}}, "needs its input's name"),
        (encoder(), {"shapes": {"input_ids": "8"}}, "cannot have shape"),
        (encoder(), {"shapes": {"input_ids": "-1x8"}}, "not a shape"),
        (encoder(), {"shapes": {"input_ids": "99999x99999"}}, "limit"),
        (encoder(), {"given": [[[1, 2]]], "shapes": {"input_ids": "1x3"}}, "drop one"),
        (encoder(), {"given": [[[1, 2]], [[1, 1, 1]]]}, "make them agree"),
        (taking("float[] x"), {}, "add --shape"),
        (taking("float[4] x, int64[2] s", "z = Reshape(x, s)"), {}, "cannot be guessed"),
    ],
)
def test_what_cannot_be_made_gets_its_cause_named(model, arguments, words):
    with pytest.raises(UsageError, match=words):
        make_feed(model, **arguments)

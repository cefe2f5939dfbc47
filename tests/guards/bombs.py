"""Small files that ask for more than any machine has. `python -m` of this runs command lines under a cap."""

import json
import sys
import zipfile

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.graphs import model

HEAD = "g (float[1] x) => (y)"
GO = "b (int64 i, bool c, float[1] a) => (bool d, float[1] z)"
HUGE = np.int64([2**20, 2**20])


def sized(nodes, **weights):
    return model(f"{HEAD} {{ {nodes} }}", **weights)


def looping(body, operands="n, go", **weights):
    return sized(f"y = Loop({operands}, x) <body = {GO} {{ {body} }}>", **{"n": 2**62, "go": True, **weights})


def branching(then, otherwise):
    """On a condition that cannot be foreseen."""
    branches = f"then_branch = t () => (p) {{ p = {then} }}, else_branch = e () => (q) {{ q = {otherwise} }}"
    return sized(f"w = Expand(x, n)  v = ReduceMax(w)  go = IsNaN(v)  y = If(go) <{branches}>", n=[100], s=HUGE)


def nested(depth):
    proto = sized("y = Identity(x)", go=True)
    node = proto.graph.node[0]
    for level in range(depth):
        node.op_type = "If"
        node.input[:] = ["go"]
        other = helper.make_graph([helper.make_node("Neg", ["x"], [f"e{level}"])], "e", [], [])
        other.output.add(name=f"e{level}")
        node.attribute.append(helper.make_attribute("else_branch", other))
        branch = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        branch.name = "t"
        branch.output.add(name=f"t{level}")
        node = branch.node.add(op_type="Identity", input=["x"], output=[f"t{level}"])
    return proto


def calling(bodies, call="y = l.F0(x)", attribute=""):
    """A function F0, F1 and so on for each body, in which NEXT stands for the next one."""
    head = '<domain: "l", opset_import: ["": 21, "l": 1]>'
    functions = (
        f"{head} F{i} {attribute} (x) => (y) {{ {body.replace('NEXT', f'l.F{i + 1}')} }}"
        for i, body in enumerate(bodies)
    )
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21, "l": 1]> {HEAD} {{ {call} }} {" ".join(functions)}'
    )


def doubling_a_constant(**attribute):
    proto = calling(["t = NEXT(x)  y = NEXT(t)"] * 14 + ["y = Neg(x)"])
    proto.functions[-1].node.append(helper.make_node("Constant", [], ["c"], **attribute))
    return proto


def passing_a_graph():
    """Each function hands the next a graph that holds eight copies of the one that it was given."""
    copies = " ".join(f"t{i} = If(x) <then_branch: graph = @b, else_branch: graph = @b>" for i in range(4))
    bodies = [f"y = NEXT <b = h () => (t0) {{ {copies} }}> (x)"] * 8 + [f"{copies}  y = Neg(t0)"]
    return calling(bodies, "y = l.F0 <b = h () => (z) { z = Neg(x) }> (x)", "<b>")


def sparse(name, size):
    values, where = numpy_helper.from_array(np.float32([7]), name), numpy_helper.from_array(np.int64([0]))
    return helper.make_sparse_tensor(values, where, [size])


def with_sparse(*sizes):
    proto = sized("y = Neg(x)")
    proto.graph.sparse_initializer.extend(sparse(f"s{i}", size) for i, size in enumerate(sizes))
    return proto


def sharing_bytes():
    proto = sized("y = Neg(x)")
    for number in range(5000):
        weight = proto.graph.initializer.add(name=f"w{number}", data_type=TensorProto.FLOAT, dims=[2**18])
        weight.data_location = TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="shared.data")
        weight.external_data.add(key="offset", value="1")  # unaligned, so each would be copied
    return proto


def claiming(kind):
    proto = sized("y = Neg(x)")
    proto.graph.initializer.add(name="w", data_type=kind, dims=[2**36], raw_data=bytes(8))
    return proto


NEGATE = "d = Identity(c)  z = Neg(a)"
INNER = "b2 (int64 j, bool e, float[1] p) => (bool f, float[1] q) { f = Identity(e)  q = Neg(p) }"
# Each with the words that its refusal must hold.
MODELS = {
    "input": (model("g (float[1048576,1048576] x) => (y) { y = Neg(x) }"), "268,435,456 elements"),
    "inputs": (model("g (float[200000000] a, float[200000000] b) => (y) { y = Add(a, b) }"), "268,435,456 elements"),
    "empty input": (model(f"g (float[0,{2**62},4] x) => (y) {{ y = Neg(x) }}"), "268,435,456 elements"),
    "axes": (model(f"g (float[{'1,' * 99}1] x) => (y) {{ y = Neg(x) }}"), "100 axes"),
    "ConstantOfShape": (sized("y = ConstantOfShape(s)", s=HUGE), "[1048576, 1048576]"),
    "Expand": (sized("y = Expand(x, s)", s=HUGE), "[1048576, 1048576]"),
    "Tile": (sized("y = Tile(x, s)", s=[2**40]), "[1099511627776]"),
    "Range": (sized("y = Range(a, b, c)", a=0, b=2**40, c=1), "[1099511627776]"),
    "Pad": (sized("y = Pad(x, s)", s=[0, 2**40 - 1]), "[1099511627776]"),
    "Resize": (sized("y = Resize(x, , s)", s=np.float32([2**40])), "[1099511627776]"),
    "OneHot": (sized("y = OneHot(x, n, v)", n=2**40, v=[0, 1]), "[1, 1099511627776]"),
    "RandomNormal": (sized("y = RandomNormal <shape = [1048576, 1048576]> ()"), "[1048576, 1048576]"),
    "padded window": (
        model("g (float[1,1,1,1] x) => (y) { y = Conv <strides=[99999, 99999], pads=[99999, 99999, 0, 0]> (x, x) }"),
        "[1, 1, 100000, 100000]",
    ),
    "outer product": (model("g (float[100000,1] a, float[100000] b) => (y) { y = Mul(a, b) }"), "[100000, 100000]"),
    "computed shape": (sized("s = Shape(x)  t = Mul(s, k)  y = Expand(x, t)", k=HUGE), "[1048576, 1048576]"),
    "doubling": (
        sized(
            "t0 = Shape(x) " + " ".join(f"t{i + 1} = Concat<axis=0>(t{i}, t{i})" for i in range(40)) + " y = Neg(t40)"
        ),
        "'t31' makes a tensor",
    ),
    "in both branches": (branching("Expand(x, s)", "Expand(x, s)"), "[1048576, 1048576]"),
    "in a loop": (looping(f"{NEGATE}  big = Expand(a, s)", n=2, s=HUGE), "[1048576, 1048576]"),
    "growing loop": (looping("d = Identity(c)  z = Concat<axis=0>(a, a)", n=60), "[2147483648]"),
    "long loop": (looping(NEGATE), "20,000 trips"),
    "loop without a count": (looping(NEGATE, '"", go'), "20,000 trips"),
    "loop with a counter": (looping("d = Less(i, n)  z = Identity(a)"), "20,000 trips"),
    "nested loops": (looping(f"d = Identity(c)  z = Loop(n, go, a) <body = {INNER}>", n=10_000), "trips in all"),
    "Scan": (
        sized(
            "t = Expand(x, s)  y = Scan(t) <num_scan_inputs = 1, body = b (float a) => (float z) { z = Neg(a) }>",
            s=[2**24],
        ),
        "trips in all",
    ),
    "nesting": (nested(25), "limit of 24"),
    "nesting past protobuf": (nested(200), "limit of 24"),
    "chain of calls": (calling(["y = NEXT(x)"] * 3000 + ["y = Neg(x)"]), "limit of 24"),
    "recursion": (calling(["y = NEXT(x)", "y = l.F0(x)"]), "call themselves"),
    "doubling calls": (calling(["t = NEXT(x)  y = NEXT(t)"] * 22 + ["y = Neg(x)"]), "1,000,000 nodes"),
    "doubling graphs": (passing_a_graph(), "1,000,000 nodes"),
    "doubling a constant": (doubling_a_constant(value=numpy_helper.from_array(np.zeros(2**16))), "bytes"),
    "doubling a sparse constant": (doubling_a_constant(sparse_value=sparse("c", 2**27)), "sparse"),
    "sparse": (with_sparse(2**40), "sparse"),
    "many sparse": (with_sparse(*[2**27] * 100), "sparse"),
    "shared bytes": (sharing_bytes(), "more than its data files"),
    "claimed floats": (claiming(TensorProto.FLOAT), "damaged"),
    "claimed nibbles": (claiming(TensorProto.INT4), "damaged"),
}


def write_header(file, descr, shape):
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})


def write_tensor_files(folder):
    """Gives their names."""
    with (folder / "elements.npy").open("wb") as file:
        write_header(file, "<f4", (2**20, 2**20))
    with (folder / "wide.npy").open("wb") as file:
        write_header(file, "<U100000000", (2**20,))
    with zipfile.ZipFile(folder / "elements.npz", "w") as archive, archive.open("x.npy", "w") as file:
        write_header(file, "|u1", (2**31,))
    with zipfile.ZipFile(folder / "unpacked.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.getinfo("x.npy").file_size = 2**40
    (folder / "elements.pb").write_bytes(claiming(TensorProto.INT4).graph.initializer[0].SerializeToString())
    return ["elements.npy", "wide.npy", "elements.npz", "unpacked.npz", "elements.pb"]


def cap():
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


if __name__ == "__main__":
    from click.testing import CliRunner

    from ulpine.cli import app

    cap()
    runs = [CliRunner().invoke(app, line) for line in json.load(sys.stdin)]
    json.dump([(run.exit_code, run.stderr) for run in runs], sys.stdout)

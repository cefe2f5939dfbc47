"""Expressions as WGSL statements.

A thread may work on four neighbouring elements at once. Their positions then hold the variable `LANE`, and every value
that depends on it is a vec4. Where the lanes' addresses are aligned neighbours, they are read or written as one.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from ulpine.engine.groups import Schedule, Stage
from ulpine.engine.ir import functions
from ulpine.engine.ir.index import Atom, Confined, Digit, Index, Point, Variable, confine, substitute, variable
from ulpine.engine.ir.scalar import (
    TRUE,
    Apply,
    Checked,
    Function,
    Inside,
    Literal,
    Load,
    Named,
    Position,
    Scalar,
    inside,
    walk,
    where,
)
from ulpine.engine.ir.tensor import Constant, Map, Tensor
from ulpine.engine.ir.types import Kind, UnsupportedError
from ulpine.engine.plan import PADDING, TOO_LARGE, Target, packed_bits, stored_as
from ulpine.engine.wgsl import numbers
from ulpine.engine.wgsl.code import Code, Value
from ulpine.engine.wgsl.memory import Slot
from ulpine.engine.wgsl.numbers import size

LANE = variable("lane", 4)
_MIXED = ("{} + {}", "{} - {}", "{} * {}", "{} / {}")  # these take a vector and a scalar together
_CANCELLING = ("{} - {}", "{} / {}")  # of equal operands a driver makes 0 and 1, be they NaN or infinite
_WIDENING = ("$T({})", "i64", "i32")


@dataclass(frozen=True)
class Setting:
    """What every kernel of a plan is written for."""

    schedule: Schedule
    target: Target
    validate: bool = False
    pieces: dict[Tensor, list[Tensor]] = field(default_factory=dict)  # of the constants that had to be cut


@dataclass(frozen=True)
class Kernel:
    name: str
    blank: str  # the source with a gap for each number, and without the declaration of `sizes`
    numbers: list[str]
    slots: tuple[Slot, ...]
    workgroups: tuple[int, int]
    complaints: tuple[tuple[str, str], ...]  # the node, if one is known, and the words of each check
    fills: bool = True  # it writes every element of its outputs


def is_quad(address: Index) -> bool:
    """Whether the lanes address four aligned neighbours."""
    if not address.terms or address.high < 3:
        return False
    return address % 4 is LANE and LANE.terms[0][0] not in (address // 4).atoms() and not address.looks_up


class Writer(Code):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.setting = setting
        self.held: dict[Tensor, Value] = {}  # the stages' values at the thread's present coordinates
        self.node = ""  # on whose behalf checks are being written
        self._slots: dict[Tensor, Slot] = {}
        self._helpers: dict[str, str] = {}
        self._complaints: list[tuple[str, str]] = []
        self._workgroups = (1, 1)

    def type_of(self, kind: Kind, wide: bool = False) -> str:
        register = kind if self.setting.target.int64 else kind.replace("64", "32")
        return f"vec4<{register}>" if wide else register

    @contextmanager
    def main(self, threads: int, workgroups: int) -> Iterator[tuple[Index, Index]]:
        """The entry point. Yields the number of the workgroup, and that of the thread in it."""
        rounds = -(-workgroups // self.setting.target.workgroups)
        self._workgroups = (-(-workgroups // rounds), rounds)
        self.line(f"@compute @workgroup_size({threads})")
        with self.block("fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32)"):
            self.line("hidden_zero = id.z;")  # every dispatch is one workgroup deep
            if rounds == 1:
                self.line("let group = id.x;")
            else:
                self.line(f"let group = id.x + id.y * {size(self._workgroups[0])};")
                self.line(f"if (group >= {size(workgroups)}) {{ return; }}")
            yield variable("group", workgroups), variable("thread", threads)
            if self.setting.validate:
                self.line("if (stray > 0u) { complain(stray - 1u); }")

    def name(self, name: str, index: Index, bound: int | None = None) -> Index:
        """A position under a name of its own. With `bound`, threads for which it is not below that return."""
        self.line(f"let {name} = {self.index(index).text};")
        if bound is not None and not index.within(bound):
            self.line(f"if ({name} >= {size(bound)}) {{ return; }}")
        return variable(name, index.high + 1 if bound is None else bound)

    def index(self, index: Index) -> Value:
        """As a u32. A negative value wraps around, so one comparison tests both ends of a range."""
        if index in self.known:
            return self.known[index]
        atoms = [(self._atom(atom), weight) for atom, weight in index.terms]
        parts = [(weight, v.text if abs(weight) == 1 else f"{v.text} * {size(abs(weight))}") for v, weight in atoms]
        if index.constant or not parts:
            parts.append((index.constant, size(abs(index.constant))))
        text = " ".join(f"{'-' if sign < 0 else '+'} {part}" for sign, part in parts)
        wide = any(value.wide for value, _ in atoms)
        if not atoms:
            return Value(size(index.constant))
        text = text[2:] if text[0] == "+" else f"0u {text}"
        self.known[index] = Value(text, wide) if text.isidentifier() else self.let(text, wide, "at")
        return self.known[index]

    def ragged(self, index: Index, count: int, tile: int) -> Index:
        """A position among `count` that are covered by tiles. If the last tile sticks out, its range is forgotten.

        Otherwise each thread's bounds would be simplified on their own, and each size of a growing tensor would need
        a kernel of its own.
        """
        if count % tile == 0:
            return index
        if LANE.terms[0][0] in index.atoms():
            return self.ragged(index // 4, count, tile) * 4 + index % 4
        return variable(self.let(self.index(index).text, prefix="at").text, 1 << 29)

    def inline(self, index: Index) -> str:
        """A position whose constant stays in sight, where a compiler makes it part of the instruction."""
        base = self.index(index - index.constant).text
        return f"{base} + {index.constant}u" if index.constant else base

    @contextmanager
    def only_if(self, condition: Scalar) -> Iterator[None]:
        with nullcontext() if condition is TRUE else self.block(f"if ({self.value(condition).text})"):
            yield

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Variable):
            return self.let("vec4(0u, 1u, 2u, 3u)", True, "lanes") if atom.name == "lane" else Value(atom.name)
        if isinstance(atom, Digit):
            base = self.index(atom.base)
            quotient = base.text if atom.divisor == 1 else f"{base.text} / {size(atom.divisor)}"
            return self.let(f"{quotient} % {size(atom.size)}" if atom.wraps else quotient, base.wide, "at")
        base = self.index(atom.base) if isinstance(atom, Confined) else self.value(atom.value.to("u32"))
        last = Value(size(atom.size - 1))
        return self.let(f"min({base.text}, {last.widened() if base.wide else last.text})", base.wide, "at")

    def value(self, scalar: Scalar) -> Value:
        if scalar not in self.known:
            self.known[scalar] = self._evaluate(scalar)
        return self.known[scalar]

    def _evaluate(self, scalar: Scalar) -> Value:
        match scalar:
            case Load():
                return self._load(scalar.tensor, scalar.point)
            case Apply():
                return self._apply(scalar)
            case Literal():
                return Value(numbers.literal(scalar.value, self.type_of(scalar.kind)))  # type: ignore[arg-type]
            case Named():
                return Value(scalar.text, scalar.wide)
            case Position():
                at = self.index(scalar.at)
                return self.let(f"bitcast<{self.type_of('i32', at.wide)}>({at.text})", at.wide)
            case Inside():
                at, end = self.index(scalar.at), Value(size(scalar.size))
                return self.let(f"{at.text} < {end.widened() if at.wide else end.text}", at.wide)
        assert isinstance(scalar, Checked)
        self._require(self.value(scalar.condition), scalar.complaint)
        return self.value(scalar.value)

    def _apply(self, scalar: Apply) -> Value:
        operands = [self.value(operand) for operand in scalar.operands]
        if scalar.form in _CANCELLING and scalar.kind == "f32" and not any(type(o) is Literal for o in scalar.operands):
            operands[1] = self.value(functions.unrelated(Named("f32", *operands[1])))
        if not any(operand.text.isidentifier() for operand in operands):
            operands[0] = self.let(operands[0].text)  # a constant expression that overflows would not compile
        wide = any(operand.wide for operand in operands)
        if scalar.kind in ("i64", "u64") and not self.setting.target.int64:
            self._require_small(scalar, operands)
        if isinstance(scalar.form, Function):
            form = f"{self._helper(scalar, scalar.form, wide)}({', '.join(['{}'] * len(operands))})"
        elif self.setting.target.int64 and (scalar.form, scalar.kind, scalar.operands[0].kind) == _WIDENING:
            # Mesa 22.3 miscompiles the comparison of a plainly widened i32 with a constant.
            u32, u64, i64 = (self.type_of(kind, wide) for kind in ("u32", "u64", "i64"))
            form = f"{i64}({u64}(bitcast<{u32}>({{}}) ^ {u32}(0x80000000u))) - 0x80000000li"
        else:
            form = scalar.form.replace("$T", self.type_of(scalar.kind, wide)).replace("$U", self.type_of("u32", wide))
        texts = [operand.widened() if wide and form not in _MIXED else operand.text for operand in operands]
        return self.let(form.format(*texts), wide)

    def _require_small(self, scalar: Apply, operands: Sequence[Value]) -> None:
        """Where 64-bit integers are held in 32 bits, an estimate in floats catches a result that would be cut."""
        if isinstance(scalar.form, Function) or any(sign in scalar.form for sign in ("<<", "~", "bitcast")):
            raise UnsupportedError("arithmetic that needs 64-bit integers, which this device lacks")
        if scalar.form in _MIXED[:3] or (scalar.form == "$T({})" and scalar.operands[0].kind != "bool"):
            floats = (Named(o.kind, v.text, v.wide).to("f32") for o, v in zip(scalar.operands, operands, strict=True))
            estimate = Apply("f32", scalar.form, tuple(floats))
            least = 0 if scalar.kind == "u64" else -2e9
            self._require(self.value((estimate >= least) & (estimate < 2e9)), TOO_LARGE)

    def _helper(self, call: Apply, function: Function, wide: bool) -> str:
        """Defines the function for these operands, and for four lanes of them if `wide`. Returns its name."""
        names, kinds = function.parameters.split(), [operand.kind for operand in call.operands]
        base = "_".join([function.name, *dict.fromkeys(kinds)])
        for name, vector in [(base, False), (f"{base}x4", True)][: 1 + wide]:
            if name in self._helpers:
                continue
            parameters = ", ".join(f"{n}: {self.type_of(kind, vector)}" for n, kind in zip(names, kinds, strict=True))
            lanes = (f"{base}({', '.join(f'{n}.{lane}' for n in names)})" for lane in "xyzw")
            body = f"return vec4({', '.join(lanes)});" if vector else textwrap.dedent(function.body).strip()
            body = textwrap.indent(body.replace("$T", self.type_of(kinds[0])), "    ")
            self._helpers[name] = f"fn {name}({parameters}) -> {self.type_of(call.kind, vector)} {{\n{body}\n}}"
        return f"{base}x4" if wide else base

    def _require(self, condition: Value, complaint: str) -> None:
        holds = f"all({condition.text})" if condition.wide else condition.text
        self.line(f"if (!{holds}) {{ complain({self._check(self.node, complaint)}u); }}")

    def _check(self, node: str, complaint: str) -> int:
        if (node, complaint) not in self._complaints:
            self._complaints.append((node, complaint))
        return self._complaints.index((node, complaint))

    def _load(self, tensor: Tensor, point: Point) -> Value:
        if tensor in self.held:
            return self._opaque(tensor, self.held[tensor])
        if (tensor, point) not in self.known:
            if isinstance(tensor, Map) and tensor in self.setting.schedule.inlined:
                self.known[tensor, point] = self._opaque(tensor, self.element(tensor, point))
            elif isinstance(tensor, Constant) and tensor.size > self._capacity(tensor):
                self.known[tensor, point] = self._read_pieces(tensor, self.address(tensor, point))
            else:
                self.known[tensor, point] = self.read(tensor, self.address(tensor, point))
        return self.known[tensor, point]

    def _opaque(self, tensor: Tensor, value: Value) -> Value:
        """The driver learns no more of a value from another primitive of this kernel than of one from memory."""
        return self.value(functions.opaque(Named(tensor.kind, *value)))

    def element(self, tensor: Map, point: Point) -> Value:
        formula = tensor.element(point)
        if isinstance(formula, Load) and formula.tensor in self.held:  # a copy has no arithmetic to regroup
            return self.held[formula.tensor]
        outer, self.node = self.node, tensor.node
        value = self.value(formula)
        self.node = outer
        return value

    def reads(self, scalar: Scalar) -> Iterator[Load]:
        """The loads from memory that evaluating the expression will make."""
        entered: set[tuple[Tensor, Point]] = set()  # or a chain of squares would take exponential time

        def below(root: Scalar) -> Iterator[Load]:
            for load in (part for part in walk(root) if isinstance(part, Load)):
                if not (isinstance(load.tensor, Map) and load.tensor in self.setting.schedule.inlined):
                    yield load
                elif (load.tensor, load.point) not in entered:
                    entered.add((load.tensor, load.point))
                    yield from below(load.tensor.element(load.point))

        return below(scalar)

    def address(self, tensor: Tensor, point: Point) -> Index:
        """Every access passes here, and is clamped unless its range proves it safe. Validation reports it instead."""
        address = self.setting.schedule.layouts.address(tensor, point)
        return address if self.setting.validate else confine(address, tensor.size)

    def slot(self, tensor: Tensor, writable: bool = False) -> Slot:
        if tensor not in self._slots:
            name = f"{'out' if writable else 'in'}{len(self._slots)}"
            bits = packed_bits(tensor.dtype, self.setting.target) if isinstance(tensor, Constant) else 0
            self._slots[tensor] = Slot(tensor, name, "u32" if bits else self.type_of(tensor.kind), writable, bits)
        return self._slots[tensor]

    def _read_pieces(self, tensor: Constant, address: Index) -> Value:
        """A constant that is too large for one binding is cut along its first long axis, and read from every piece."""
        pieces = self.setting.pieces
        if tensor not in pieces:
            value = tensor.value.squeeze()
            height = max(self._capacity(tensor) // (value.size // len(value)) // 4 * 4, 1)
            parts = (value[at : at + height] for at in range(0, len(value), height))
            pieces[tensor] = [Constant(part.shape, part.dtype, part) for part in parts]
        chosen: Scalar = Literal(tensor.kind, 0)
        start = 0
        for piece in pieces[tensor]:
            found = Named(tensor.kind, *self.read(piece, confine(address - start, piece.size)))
            chosen = where(inside(address - start, piece.size), found, chosen)
            start += piece.size
        return self.value(chosen)

    def _capacity(self, tensor: Constant) -> int:
        target = self.setting.target
        bits = packed_bits(tensor.dtype, target) or 8 * stored_as(tensor.dtype, target).itemsize
        return (target.binding_bytes - PADDING) * 8 // bits

    def read(self, tensor: Tensor, address: Index) -> Value:
        slot = self.slot(tensor)
        found = self._fetch(slot, address)
        return self.value(functions.unpacked(Named("u32", *found), tensor.dtype)) if slot.bits else found

    def _fetch(self, slot: Slot, address: Index) -> Value:
        bind = self.snapshot if slot.writable else self.let
        if is_quad(address):
            return bind(f"{slot.accessor('read4')}({self.index(address // 4).text})", True)
        at, read = self.index(address), slot.accessor("read")
        if at.wide:
            return bind(f"vec4({', '.join(f'{read}({at.lane(lane)})' for lane in range(4))})", True)
        return bind(f"{read}({at.text})", False)

    def write(self, tensor: Tensor, address: Index, value: Value) -> None:
        slot = self.slot(tensor, writable=True)
        if tensor.kind == "f32" and stored_as(tensor.dtype, self.setting.target) != tensor.dtype:
            value = self.value(functions.rounded(Named("f32", *value), tensor.dtype))
        if is_quad(address):
            self.line(f"{slot.accessor('write4')}({self.index(address // 4).text}, {value.widened()});")
            return
        at = self.index(address)
        for lane in range(4 if at.wide else 1):
            self.line(f"{slot.accessor('write')}({at.lane(lane)}, {value.lane(lane)});")

    def compute(self, stage: Stage, coordinates: Point, at: Point) -> None:
        """Evaluates an elementwise stage where the kernel's `coordinates` have the values `at`."""
        assert isinstance(stage.tensor, Map)
        point = tuple([substitute(index, coordinates, at) for index in stage.point])
        self.held[stage.tensor] = self.element(stage.tensor, point)

    def store(self, stage: Stage, coordinates: Point, at: Point) -> None:
        """Writes the stage's value, if another kernel or the caller needs it."""
        if stage.tensor in self.setting.schedule.stored:
            point = tuple([substitute(index, coordinates, at) for index in stage.written])
            self.write(stage.tensor, self.address(stage.tensor, point), self.held[stage.tensor])

    def kernel(self, name: str, declarations: Sequence[str] = (), fills: bool = True) -> Kernel:
        slots, target = tuple(self._slots.values()), self.setting.target
        head = ["enable f16;"] if any(stored_as(slot.tensor.dtype, target).itemsize == 2 for slot in slots) else []
        for binding, slot in enumerate(slots):
            stray = f"kernel {name} reached outside its buffer {slot.name}"
            head += slot.declare(binding, target, self._check("", stray) if self.setting.validate else None)
        head.append("var<private> hidden_zero: u32;")
        if self.setting.validate:
            head.append("var<private> stray = 0u;")
        if self._complaints:
            head.append(f"@group(0) @binding({len(slots)}) var<storage, read_write> fault: atomic<u32>;")
            head.append("fn complain(check: u32) { atomicMax(&fault, «0u» + check); }")
        body = "\n\n".join([*self._helpers.values(), "\n".join(self.lines)])
        parts = ["\n".join([*head, *declarations]), *([numbers.FROM_BITS] if "from_bits" in body else []), body]
        blank, values = numbers.outline("\n\n".join(parts) + "\n")
        return Kernel(name, blank, values, slots, self._workgroups, tuple(self._complaints), fills)


def power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(math.log2(max(at_least, 1))), 0)

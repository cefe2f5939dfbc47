"""The expression for one element of a tensor. Python's operators build it; a Python number takes its partner's kind."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from ulpine.engine.ir.index import Index, Lookup, Point, coarsened
from ulpine.engine.ir.types import Kind

if TYPE_CHECKING:
    from ulpine.engine.ir.tensor import Tensor

Operand: TypeAlias = "Scalar | float"


@dataclass(eq=False, slots=True)
class Scalar:
    kind: Kind

    def __add__(self, other: Operand) -> Scalar:
        return apply("{} + {}", self, other)

    def __sub__(self, other: Operand) -> Scalar:
        return apply("{} - {}", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return apply("{} - {}", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return apply("{} * {}", self, other)

    def __truediv__(self, other: Operand) -> Scalar:
        """Of integers, this rounds towards zero."""
        return apply("{} / {}", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return apply("{} / {}", other, self)

    def __neg__(self) -> Scalar:
        return apply("-{}", self) if self.kind == "f32" else 0 - self

    def __and__(self, other: Operand) -> Scalar:
        if self.kind == "bool" and isinstance(other, Scalar) and TRUE in (self, other):
            return other if self is TRUE else self
        return apply("{} & {}", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return apply("{} | {}", self, other)

    def __xor__(self, other: Operand) -> Scalar:
        return apply("{} != {}" if self.kind == "bool" else "{} ^ {}", self, other)

    def __invert__(self) -> Scalar:
        return apply("!{}" if self.kind == "bool" else "~{}", self)

    def __lt__(self, other: Operand) -> Scalar:
        return apply("{} < {}", self, other, kind="bool")

    def __le__(self, other: Operand) -> Scalar:
        return apply("{} <= {}", self, other, kind="bool")

    def __gt__(self, other: Operand) -> Scalar:
        return apply("{} > {}", self, other, kind="bool")

    def __ge__(self, other: Operand) -> Scalar:
        return apply("{} >= {}", self, other, kind="bool")

    def equals(self, other: Operand) -> Scalar:
        return apply("{} == {}", self, other, kind="bool")

    __radd__ = __add__
    __rmul__ = __mul__

    def __bool__(self) -> bool:
        raise TypeError("a shader's value is not known in Python: use `where`")

    def to(self, kind: Kind) -> Scalar:
        """The same number in another kind. A float is rounded towards zero."""
        return self if kind == self.kind else Apply(kind, "$T({})", (self,))

    def reinterpreted(self, kind: Kind) -> Scalar:
        """The same bits in another kind."""
        return self if kind == self.kind else Apply(kind, "bitcast<$T>({})", (self,))


@dataclass(eq=False, slots=True)
class Literal(Scalar):
    value: float  # for an integer kind, an infinity stands for that end of its range


@dataclass(eq=False, slots=True)
class Position(Scalar):
    at: Index


@dataclass(eq=False, slots=True)
class Inside(Scalar):
    at: Index
    size: int


@dataclass(eq=False, slots=True)
class Load(Scalar):
    tensor: Tensor
    point: Point


@dataclass(eq=False, slots=True)
class Apply(Scalar):
    # WGSL that holds for scalars and vectors alike, with {} for operands, $T for its type, and $U for as many u32.
    form: str | Function
    operands: tuple[Scalar, ...]


@dataclass(eq=False, slots=True)
class Checked(Scalar):
    value: Scalar
    condition: Scalar
    complaint: str


@dataclass(eq=False, slots=True)
class Named(Scalar):
    """A value that the kernel being written already holds."""

    text: str
    wide: bool = False  # four lanes, in a vec4


@dataclass(frozen=True, eq=False)
class Function:
    """A WGSL function of scalars. In `body`, $T is the type of the first parameter."""

    name: str
    parameters: str  # their names, between spaces
    body: str
    result: Kind | None = None  # by default, that of the first parameter

    def __call__(self, *operands: Operand) -> Scalar:
        return apply(self, *operands, kind=self.result)


SELECT = "select({}, {}, {})"
TRUE = Literal("bool", True)
FALSE = Literal("bool", False)


def _scalars(*operands: Operand) -> tuple[Scalar, ...]:
    kind: Kind = next((operand.kind for operand in operands if isinstance(operand, Scalar)), "f32")
    return tuple(operand if isinstance(operand, Scalar) else Literal(kind, operand) for operand in operands)


def apply(form: str | Function, *operands: Operand, kind: Kind | None = None) -> Scalar:
    """Any WGSL operator or built-in function, such as `apply("floor({})", x)`."""
    scalars = _scalars(*operands)
    return Apply(kind or scalars[0].kind, form, scalars)


def where(condition: Scalar, then: Operand, otherwise: Operand) -> Scalar:
    """Both sides are computed, so each must be safe: read at `confine`d positions."""
    chosen, other = _scalars(then, otherwise)
    if isinstance(condition, Literal):
        return chosen if condition.value else other
    return Apply(chosen.kind, SELECT, (other, chosen, condition))


def position(index: Index) -> Scalar:
    """An index as a value."""
    return Position("i32", index) if index.terms else Literal("i32", index.constant)


def inside(index: Index, size: int) -> Scalar:
    """Whether an index lies in range(size)."""
    if index.within(size):
        return TRUE
    if index.high < 0 or index.low >= size:
        return FALSE
    return Inside("bool", *coarsened(index, size))


def checked(value: Scalar, condition: Scalar, complaint: str) -> Scalar:
    """`value`. Where `condition` fails for any element, the run raises an error with the node and the complaint."""
    return Checked(value.kind, value, condition, complaint)


def walk(*roots: Scalar) -> Iterator[Scalar]:
    """Every distinct part of the expressions, those inside looked-up positions included."""
    seen: set[Scalar] = set()
    pending = list(reversed(roots))
    while pending:
        part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        yield part
        if isinstance(part, Apply):
            pending.extend(reversed(part.operands))
        elif isinstance(part, Checked):
            pending += part.condition, part.value
        elif isinstance(part, Load | Position | Inside):
            for index in part.point if isinstance(part, Load) else (part.at,):
                if index.looks_up:
                    pending.extend(atom.value for atom in index.atoms() if isinstance(atom, Lookup))

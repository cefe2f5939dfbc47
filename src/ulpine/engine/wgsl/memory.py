"""A kernel's buffers, and the functions through which it touches them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.plan import Target, stored_as
from ulpine.engine.wgsl.numbers import size


@dataclass
class Slot:
    tensor: Tensor
    name: str
    register: str  # the type of an element once it is read
    writable: bool
    bits: int = 0  # of each element of a packed constant, which is read as its bare code
    uses: set[str] = field(default_factory=set)  # of "read", "read4", "write" and "write4"

    def accessor(self, use: str) -> str:
        self.uses.add(use)
        return f"{use}_{self.name}"

    def declare(self, binding: int, target: Target, check: int | None) -> Iterator[str]:
        """The buffer and its accessors. With `check`, they clamp an access that is out of range and note it."""
        stored = stored_as(self.tensor.dtype, target)
        cell = "u32" if self.bits else f"{stored.kind}{stored.itemsize * 8}"
        # Storing one component of a vector may store all four, and so race with a neighbour.
        vectors = not self.bits and "write" not in self.uses and any(use.endswith("4") for use in self.uses)
        access = "read_write" if self.writable else "read"
        element = f"vec4<{cell}>" if vectors else cell
        yield f"@group(0) @binding({binding}) var<storage, {access}> {self.name}: array<{element}>;"
        index = "i" if check is None else "at"
        for use in sorted(self.uses):
            wide = use.endswith("4")
            held, kept = (f"vec4<{t}>" if wide else t for t in (self.register, cell))
            if self.bits:
                places = [self._codes(wide)]
            elif wide == vectors:
                places = [f"{self.name}[i]"]
            elif vectors:
                places = [f"{self.name}[i / 4u][i % 4u]"]
            else:
                places = [f"{self.name}[i * 4u + {lane}u]" for lane in range(4)]
            if use.startswith("read"):
                header = f"({index}: u32) -> {held}"
                found = places[0] if len(places) == 1 else f"vec4({', '.join(places)})"
                body = f"return {found};" if held == kept else f"return {held}({found});"
            else:
                header = f"({index}: u32, value: {held})"
                value = "value" if held == kept else f"{kept}(value)"
                parts = [value] if len(places) == 1 else [f"{value}.{lane}" for lane in "xyzw"]
                body = " ".join(f"{place} = {part};" for place, part in zip(places, parts, strict=True))
            count = self.tensor.size // 4 if wide else self.tensor.size
            guard = ""
            if check is not None:  # without a branch: hundreds of those keep SwiftShader compiling for minutes
                guard = f"let i = min(at, {size(count - 1)}); stray = select(stray, {check + 1}u, i != at); "
            yield f"fn {use}_{self.name}{header} {{ {guard}{body} }}"

    def _codes(self, wide: bool) -> str:
        """Element `i` of a packed constant, or if `wide` its `i`th four."""
        bits, mask = self.bits, f"{(1 << self.bits) - 1}u"
        count = 32 // bits
        if not wide:
            return f"({self.name}[i / {count}u] >> (i % {count}u * {bits}u)) & {mask}"
        shifts = f"vec4({', '.join(f'{lane * bits % 32}u' for lane in range(4))})"
        if bits == 16:
            return f"(vec2({self.name}[i * 2u], {self.name}[i * 2u + 1u]).xxyy >> {shifts}) & vec4({mask})"
        word = f"{self.name}[i / {count // 4}u] >> (i % {count // 4}u * {4 * bits}u)"
        return f"(vec4({word}) >> {shifts}) & vec4({mask})"

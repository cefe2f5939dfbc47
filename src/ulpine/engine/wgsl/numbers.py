"""Numbers in WGSL.

A kernel is first written with its numbers marked. When it is finished each mark becomes a literal, or, if it changes
with the input's shape, a uniform, so that one compiled kernel serves many shapes.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection

import numpy as np

from ulpine.engine.ir.types import Kind, UnsupportedError

_MARK = re.compile("«(.*?)»")
_FLOAT = np.finfo(np.float32)
# A driver assumes that no value is NaN or infinite, and folds `x * 0`. So it is never shown those constants.
FROM_BITS = "fn from_bits(bits: u32) -> f32 {\n    return bitcast<f32>(bits + hidden_zero);\n}"


def size(number: int) -> str:
    """A marked u32."""
    return f"«{number & 0xFFFFFFFF}u»"


def literal(value: float, kind: Kind) -> str:
    """Exactly `value`, in a form that both wgpu and browsers accept."""
    if kind == "bool":
        return "true" if value else "false"
    if kind == "f32":
        return _float(value)
    limits = np.iinfo(f"{kind[0]}{int(kind[1:]) // 8}")
    number = (limits.max if value > 0 else limits.min) if math.isinf(value) else int(value)
    if not limits.min <= number <= limits.max:
        raise UnsupportedError(f"the constant {number} does not fit in {kind}")
    if kind == "u32":
        return size(number)
    if abs(number) < 1 << 31:
        return f"{kind}({size(number)})" if number >= 0 else f"(-{kind}({size(-number)}))"
    if kind == "i32":
        return f"i32({number})"
    if kind == "u64":
        return f"{number}lu"
    return f"({number + 1}li - 1li)" if number == limits.min else f"({number}li)"


def _float(value: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    bits = int(single.view(np.uint32))
    if not _FLOAT.tiny <= abs(single) <= _FLOAT.max:  # NaN, infinities, subnormals and zeros
        return f"from_bits({bits:#010x}u)"
    # A decimal is read as a float64 first. That may round twice, and the largest float32 then seems out of range.
    text = str(abs(single))
    if abs(single) == _FLOAT.max or np.float32(float(text)) != abs(single):
        text = float(abs(single)).hex().replace("0000000p", "p")
    return f"(-«{text}f»)" if single < 0 else f"«{text}f»"


def outline(marked: str) -> tuple[str, list[str]]:
    """The text without its numbers, and those numbers."""
    pieces = _MARK.split(marked)
    return "«»".join(pieces[::2]), pieces[1::2]


def settle(blank: str, numbers: list[str], varying: Collection[int]) -> tuple[str, tuple[int, ...]]:
    """The source with the numbers filled in, and the words of the uniform `sizes` that holds the varying ones."""
    words: list[int] = []
    texts = list(numbers)
    for place in sorted(varying):
        number, slot = numbers[place], f"sizes[{len(words) // 4}].{'xyzw'[len(words) % 4]}"
        if number.endswith("u"):
            texts[place] = slot
            words.append(int(number[:-1]))
        else:
            texts[place] = f"bitcast<f32>({slot})"
            value = float.fromhex(number[:-1]) if number.startswith("0x") else float(number[:-1])
            words.append(int(np.float32(value).view(np.uint32)))
    return "".join(piece + text for piece, text in zip(blank.split("«»"), [*texts, ""], strict=True)), tuple(words)

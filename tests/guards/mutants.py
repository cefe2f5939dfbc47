"""Seeded damage to bytes, text, JSON and models."""

import copy

import onnx
from google.protobuf.message import Message

EDGES = [0, 1, -1, 2, 3, -2, 5, 7, 64, 255, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e30, 1e-30, float("inf"), float("nan")]
PIECES = [*"@:,=/\\.x×*-+()[]{}'\" \t\n\0%~#é٣²", "..", "1", "0", "9" * 5000, "\udc80", "{outputs}", "cpu", "1e3"]
JSON_VALUES = [None, True, -1, 2**70, 0.5, float("nan"), "", "x", "\x1b[2J", "\udc80", [], [[]], {}, {"": {}}]
_TELLING = {"op_type", "attribute", "i", "ints", "f", "s", "raw_data", "dim_value", "dim", "elem_type", "version"}


def damaged(content, rng):
    data = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(data) or 1), rng.choice([1, 1, 1, 2, 4, 8])
        edge = (rng.choice(EDGES) % 2**64).to_bytes(8, "little")[:length]
        data[at : at + length] = rng.choice([rng.randbytes(length), edge, edge, b"", data[at : at + length] * 2])
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data)


def mistyped(text, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *PIECES]) + text[at + rng.choice([0, 0, 1, 3]) :]
    return text


def edited(document, rng):
    """A copy of a JSON value with one entry replaced or removed."""
    document = copy.deepcopy(document)
    holder, key = rng.choice(list(_entries(document)))
    if rng.random() < 0.3:
        del holder[key]
    else:
        holder[key] = rng.choice(JSON_VALUES)
    return document


def _entries(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _entries(value[key])


def mutated(original, rng, operators):
    """A copy of a model that still parses, with a few numbers, names, operators or members changed."""
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        fields = list(_fields(model))
        names = [getattr(message, field.name) for message, field in fields if field.name == "name"]
        # Most other changes are refused at once.
        weights = [8 if field.name in _TELLING else 1 for _, field in fields]
        ((message, field),) = rng.choices(fields, weights)
        _change(message, field, rng, operators if field.name == "op_type" else ["", *names])
    return model


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type is not None:
            for member in [value] if isinstance(value, Message) else value:
                yield from _fields(member)


def _change(message, field, rng, words):
    old = getattr(message, field.name)
    if isinstance(old, Message) or rng.random() < 0.1:
        message.ClearField(field.name)
    elif isinstance(old, int | float | str | bytes):
        setattr(message, field.name, _other(old, field, rng, words))
    elif rng.random() < 0.25:
        old.append(rng.choice(old))
    elif field.message_type is not None or rng.random() < 0.3:
        del old[rng.randrange(len(old))]
    else:
        old[rng.randrange(len(old))] = _other(old[0], field, rng, words)


def _other(old, field, rng, words):
    if field.enum_type is not None:
        return rng.choice(list(field.enum_type.values_by_number))
    if field.cpp_type == field.CPPTYPE_INT32:  # mostly element types
        return rng.randrange(-1, 30)
    if isinstance(old, int):
        number = rng.choice([*EDGES, old // 2, abs(old) % 30 + 1])
        return abs(number) if field.cpp_type == field.CPPTYPE_UINT64 else number
    if isinstance(old, bytes):
        return damaged(old, rng)
    return rng.choice(FLOATS if isinstance(old, float) else words)

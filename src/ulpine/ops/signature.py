"""Whether a node's operands are of the kinds that its operator takes, so that records need not ask."""

from __future__ import annotations

from functools import cache

from onnx import defs

from ulpine.ops.record import Call, Value

_TENSOR, _NOTHING = "a tensor", "missing"
_KINDS = {"tensor": _TENSOR, "seq": "a sequence", "map": "a map", "optional": _NOTHING}


def check_operands(call: Call) -> None:
    """Raises ValueError if a required operand is omitted, or a sequence stands where a tensor belongs, or the like."""
    for index, value in enumerate(call.values):
        taken = _kinds_taken(call.node.op, call.node.domain, call.opset, index)
        if (kind := _kind_of(value)) not in taken:
            wanted = "" if value is None else ", not " + " or ".join(sorted(taken - {_NOTHING}))
            raise ValueError(f"input {index} is {kind}{wanted}")


def _kind_of(value: Value) -> str:
    if value is None:
        return _NOTHING
    return _KINDS["seq" if isinstance(value, list) else "map" if isinstance(value, dict) else "tensor"]


@cache
def _kinds_taken(op: str, domain: str, opset: int, index: int) -> frozenset[str]:
    # One record serves every opset, so it also takes what the newest one does.
    schemas = [defs.get_schema(op, opset, domain), defs.get_schema(op, domain)] if defs.has(op, opset, domain) else []
    options, kinds = defs.OpSchema.FormalParameterOption, set()
    for formals in (schema.inputs for schema in schemas):
        if index < len(formals) or (formals and formals[-1].option == options.Variadic):
            formal = formals[min(index, len(formals) - 1)]
            for outer, inner, *_ in (name.split("(") for name in formal.types):
                kinds |= {_KINDS[outer], _KINDS[inner if outer == "optional" else outer]}
            kinds |= {_NOTHING} if formal.option == options.Optional else set()
    # Other vendors' operators take tensors. Their records ask for the required ones by `Call.tensor`.
    return frozenset(kinds or {_TENSOR, _NOTHING})

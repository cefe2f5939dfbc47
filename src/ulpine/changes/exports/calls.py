"""The calls to which an export is held: the example, a second call, and other sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ulpine.changes.exports.recording import Operation, Recorder
from ulpine.changes.exports.wrapping import Flat, by_path, copy_for_inference

# The second call has other values, in case the export holds a number that it read off the example. Signs stay.
_FACTOR = 0.75


@dataclass(frozen=True)
class Call:
    name: str
    inputs: Sequence[Any]
    earlier: Sequence[Any] | None = None  # the inputs of a call that the same module has had before


def second_call(example: Sequence[Any], *, is_traced: bool) -> Call:
    """The older exporter traces, and so may also hold a count that it read off a mask or off indices."""
    inputs = [x * _FACTOR if x.is_floating_point() else _other_integers(x) if is_traced else x for x in example]
    return Call("a second call", inputs, example)


def _other_integers(x: Any) -> Any:
    """With another last element: a mask's is flipped, a count is one less, and an index is a copy of the first."""
    if x.is_complex() or not x.numel():
        return x
    flat = x.flatten().clone()
    if len(flat) == 1:
        flat[0] = flat[0] - 1 if flat[0] > 1 else flat[0]
    else:
        flat[-1] = not flat[-1] if flat.min() >= 0 and flat.max() <= 1 else flat[0]
    return flat.reshape(x.shape)


@contextmanager
def plainly(*, is_exported: bool = False) -> Iterator[None]:
    """Eagerly, in the declared types, and with PyTorch's generator left as it is."""
    with (
        _without_fast_path(),
        torch.no_grad(),
        torch.random.fork_rng([]),
        torch.autocast("cpu", enabled=False),
        nullcontext() if is_exported else torch.compiler.set_stance("force_eager"),
    ):
        yield


@contextmanager
def _without_fast_path() -> Iterator[None]:
    """Under `no_grad`, PyTorch's transformer layers would run as one operator that has no export, and zero padding."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class Subject:
    """A module with its arguments. Only copies run, since it may change its buffers and its inputs."""

    def __init__(self, module: Any, arguments: Any) -> None:
        self._module, self._arguments = module, arguments

    def fresh(self) -> Flat:
        flat: Flat = Flat(copy_for_inference(self._module), self._arguments).eval()
        return flat

    def outputs(self, call: Call) -> dict[str, Any]:
        with plainly():
            return by_path(self._ready(call).whole_result(*(x.clone() for x in call.inputs)), "output")

    def recorded(self, call: Call) -> tuple[list[Operation], list[Operation | None], list[str]]:
        """The operations, the one that made each output, and in words what the earlier call changed in the module."""
        with plainly():
            flat, inputs = self._ready(call), [x.clone() for x in call.inputs]
            changed = _changed(_state(self.fresh().module), _state(flat.module))
            tensors = {words: x for words, x in changed.items() if isinstance(x, torch.Tensor)}
            with Recorder(dict(zip(map(str, range(len(inputs))), inputs, strict=True)), tensors) as recorder:
                result = flat.whole_result(*inputs)
        return recorder.operations, [recorder.writer(x) for x in by_path(result, "").values()], list(changed)

    def _ready(self, call: Call) -> Flat:
        flat = self.fresh()
        if call.earlier is not None:
            flat.whole_result(*(x.clone() for x in call.earlier))
        return flat


def _state(module: Any) -> dict[str, Any]:
    state = {f"the parameter {name}": x for name, x in module.named_parameters()}
    state |= {f"the buffer {name}": x for name, x in module.named_buffers()}
    for path, part in module.named_modules():
        for name, value in vars(part).items():
            if name not in ("_parameters", "_buffers", "_modules"):
                held = {name: value} if isinstance(value, int | float) else by_path(value, name)
                state |= {f"the attribute {'.'.join(filter(None, (path, key)))}": x for key, x in held.items()}
    return state


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    def is_same(one: Any, other: Any) -> bool:
        if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
            return one.layout != torch.strided or bool(
                one.shape == other.shape and torch.equal(one.nan_to_num(), other.nan_to_num())
            )
        return type(one) is type(other) and bool(one == other)

    return {words: value for words, value in after.items() if not is_same(before.get(words), value)}

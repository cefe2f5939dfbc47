"""One call of a module, as the operators that PyTorch ran for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ulpine.changes.exports.wrapping import as_in_graph, by_path
from ulpine.numerics.formats import Array
from ulpine.targets.pytorch.sites import Site, Sites


@dataclass(eq=False)
class Operation:
    op: str
    site: Site
    results: list[Array]
    earlier: list[Operation]  # those that wrote what it reads
    state: list[str] = field(default_factory=list)  # what it reads of the tensors that an earlier call changed
    is_view: bool = False
    is_constant: bool = False  # it depends on no input


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Tensors are followed by their storage, so that a write through a view counts."""

    def __init__(self, inputs: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._sites, self._kept = Sites(), [*inputs.values(), *state.values()]  # or a storage might be used again
        self._state = {_storage(tensor): name for name, tensor in state.items()}
        self._writers: dict[int, Operation] = {}
        self._by_identity: dict[int, Operation] = {}
        for tensor in inputs.values():
            self._writers[_storage(tensor)] = Operation("input", Site(), [as_in_graph(tensor.clone())], [])

    def writer(self, tensor: Any) -> Operation | None:
        own, last = self._by_identity.get(id(tensor)), self._writers.get(_storage(tensor))
        return own if own and own.is_view and (last is None or last in self._behind_views(own)) else last

    def _behind_views(self, operation: Operation) -> Iterator[Operation]:
        for earlier in operation.earlier:
            yield from self._behind_views(earlier) if earlier.is_view else [earlier]

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = [x for x in by_path((args, kwargs or {}), "").values() if _is_plain(x)]
        earlier = [writer for tensor in read if (writer := self.writer(tensor))]
        state = [self._state[key] for key in map(_storage, read) if key in self._state and key not in self._writers]
        result = function(*args, **(kwargs or {}))
        made = [x for x in by_path(result, "").values() if _is_plain(x)]
        is_constant = not state and all(one.is_constant for one in earlier)
        results = [as_in_graph(x.detach().clone()) for x in made if not (is_constant and function.is_view)]
        operation = Operation(str(function.overloadpacket), self._sites.here(), results, earlier, state)
        operation.is_view, operation.is_constant = function.is_view, is_constant
        self.operations.append(operation)
        self._kept += made
        self._by_identity.update((id(tensor), operation) for tensor in made)
        if not function.is_view:
            self._writers.update((_storage(tensor), operation) for tensor in made)
        return result


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_plain(tensor: Any) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested

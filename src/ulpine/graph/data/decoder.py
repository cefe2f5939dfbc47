"""The inputs of a language model for some tokens, and the cache that it carries from one step to the next."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpine.errors import UsageError
from ulpine.graph.data.companions import Companions
from ulpine.graph.given import names_text, shape_text
from ulpine.graph.model import Graph, Port
from ulpine.graph.sizes import is_past
from ulpine.numerics.formats import Array, is_float
from ulpine.ops.record import Value

_NOT_TOKENS = re.compile("mask|pos|type|segment|len|cache|past|keep|branch")


def is_present(name: str) -> bool:
    """Whether an output holds a language model's cached keys or values."""
    return "present" in re.split(r"[^a-z]+", name.lower()) or name.lower().startswith("presents") or is_past(name)


@dataclass(frozen=True, eq=False)
class TextModel:
    graph: Graph
    companions: Companions

    @cached_property
    def ids(self) -> Port:
        """The input that takes tokens."""
        integers = [p for p in self.graph.inputs if p.dtype is not None and p.dtype.kind in "iu" and p.shape != ()]
        ports = [port for port in integers if not _NOT_TOKENS.search(port.name.lower())]
        if not ports:
            names = names_text(port.name for port in self.graph.inputs)
            raise UsageError(f"No input of the model ({names}) takes tokens, so text is no sample for it.")
        return next((port for port in ports if port.name == "input_ids"), ports[0])

    @property
    def length(self) -> int | None:
        """The number of tokens, if the model fixes it."""
        return last if isinstance(last := (self.ids.shape or [None])[-1], int) else None

    @cached_property
    def carried(self) -> dict[str, str]:
        """For each output that is cache, the input that it becomes. They pair by name, or else in their order."""
        past = [port.name for port in self.graph.inputs if is_past(port.name) and len(port.shape or ()) > 2]
        present = [port.name for port in self.graph.outputs if is_present(port.name)]
        by_key = {_key(name): name for name in present}
        if len(by_key) == len(present) and sorted(by_key) == sorted(map(_key, past)):
            return {by_key[_key(name)]: name for name in past}
        return dict(zip(present, past, strict=True)) if len(past) == len(present) else {}

    def require_decoder(self) -> None:
        """Raises `UsageError` unless the model can generate."""
        fed = self.feed([0] * (self.length or 1))
        if missing := [port.name for port in self.graph.inputs if port.name not in fed]:
            raise UsageError(f"Generating needs a decoder alone, and this model also takes {names_text(missing)}.")
        if self.length:
            raise UsageError(f"The model takes exactly {self.length} tokens; to generate, export it with open sizes.")
        if not self.carried and any(is_past(port.name) for port in self.graph.inputs):
            raise UsageError("The model's outputs do not give back its cache, so it cannot generate.")
        if not self.logits:
            raise UsageError("The model has no logits to choose a token from; leave out --tokens.")

    @cached_property
    def logits(self) -> str:
        """The name of the output that scores the next token, if there is one."""
        ports = [p for p in self.graph.outputs if not is_present(p.name) and (p.dtype is None or is_float(p.dtype))]
        named = [port.name for port in ports if "logit" in port.name.lower()]
        others = [port.name for port in ports if not re.search("hidden|embed|pool", port.name.lower())]
        return next(iter(named or others), "")

    def feed(
        self, ids: Sequence[int], cache: Mapping[str, Value] | None = None, past: int = 0, padding: int = 0
    ) -> dict[str, Value]:
        """Those inputs that follow from `ids`, which come after `past` tokens that are in `cache`."""
        if (count := self.length or len(ids)) < len(ids):
            raise UsageError(f"The text has {len(ids):,} tokens, and the model takes {count:,}; shorten it.")
        feed: dict[str, Value] = {}
        for port in self.graph.inputs:
            if is_past(port.name) and len(port.shape or ()) > 2:
                if "encoder" not in port.name:
                    feed[port.name] = cache[port.name] if cache else self._empty_cache(port)
            elif port is self.ids:
                feed[port.name] = _shaped(port, [*ids, *[padding] * (count - len(ids))])
            elif (values := _beside_tokens(port, len(ids), count, past)) is not None:
                feed[port.name] = _shaped(port, values)
        return feed

    def _empty_cache(self, port: Port) -> Array:
        shape = list(port.shape or ())
        open_axes = [index for index, axis in enumerate(shape) if not isinstance(axis, int)]
        lengths = [index for index in open_axes if re.search("seq|past|len", str(shape[index]))]
        if not lengths and len(shape) - 2 not in open_axes:
            raise UsageError(
                f"The cache {port.name!r} has the fixed shape {shape_text(shape)}; give its tensors with --inputs."
            )
        empty = lengths[0] if lengths else len(shape) - 2
        sizes = [0 if index == empty else axis if isinstance(axis, int) else 1 for index, axis in enumerate(shape)]
        if len(shape) - 1 in open_axes and empty != len(shape) - 1:
            sizes[-1] = self._head_size(port)
        return np.zeros(sizes, port.dtype)

    def _head_size(self, port: Port) -> int:
        """ONNX Runtime's model builder leaves it open."""
        sizes = {node.attrs.get("head_size") for node in self.graph.consumers.get(port.name, ())}
        decoder = self.companions.settings("genai_config.json").get("model", {}).get("decoder", {})
        size = sizes.pop() if len(sizes) == 1 else None
        size = size or decoder.get("head_size") or self.companions.settings("config.json").get("head_dim")
        if not isinstance(size, int):
            raise UsageError(f"The model leaves the last axis of {port.name!r} open; put its config.json beside it.")
        return size


def _key(name: str) -> str:
    return re.sub(r"past(_key_values)?|presents?|new|\b(in|out)(put)?\b|[\W_]", "", name.lower())


def _beside_tokens(port: Port, real: int, count: int, past: int) -> Sequence[int] | None:
    """Of `count` new tokens, `real` are not padding."""
    name, rank = port.name.lower(), len(port.shape or ())
    if "decoder" in name or rank > 2:
        return None
    if "mask" in name:
        return [1] * (past + real) + [0] * (count - real)
    if re.search("position|pos_id", name):
        return range(past, past + count)
    if re.search("type_id|segment", name):
        return [0] * count
    if name == "use_cache_branch":
        return [past > 0]
    return [1] if name.endswith("logits_to_keep") else None


def _shaped(port: Port, values: Sequence[int]) -> Array:
    row = np.array(values).astype(port.dtype)
    if port.shape is not None and len(port.shape) < 2:
        return row.reshape(row.shape[: len(port.shape)])
    batch = (port.shape or [1])[0]
    return np.tile(row, (batch if isinstance(batch, int) else 1, 1))

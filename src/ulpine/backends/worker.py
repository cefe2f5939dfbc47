"""The worker's side: the jobs that a worker process can be given."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from ulpine.backends.adapters import adapter_for
from ulpine.backends.adapters.base import Adapter, Built
from ulpine.backends.endings import as_ulpine_error
from ulpine.backends.frames import read_frames, write_frame
from ulpine.backends.results import require_named_arrays
from ulpine.backends.spec import parse


def scout(spec: str, scratch: Path, requests: IO[bytes], replies: IO[bytes]) -> None:
    """The only reply is the runtime's GPUs, separated by spaces."""
    write_frame(replies, " ".join(adapter_for(parse(spec)).gpus()).encode())


def serve(spec: str, scratch: Path, requests: IO[bytes], replies: IO[bytes]) -> None:
    """The first reply is the identity. Then each request gets the replies of `_answer`, cut short by any error."""
    from ulpine.backends.wire import decode, encode

    def reply(message: Any) -> None:
        write_frame(replies, encode(message, scratch))

    try:
        adapter = adapter_for(parse(spec))
        if adapter.starts_programs:  # they are killed, and cannot remove their temporary files themselves
            os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch)))
        reply(adapter.start())
    except Exception as error:
        reply(as_ulpine_error(error))
        return
    kept: dict[int, Built] = {}
    for request in read_frames(requests):
        if not kept:
            gc.freeze()  # what is alive between runs stays for good; skipping it makes the collection below instant
        try:
            for message in _answer(adapter, kept, *decode(request)):
                reply(message)
                del message  # a second set of outputs should not be made while the first is held
        except Exception as error:
            reply(as_ulpine_error(error))
        gc.collect()  # a runtime caught in a cycle would keep its memory and its threads


def _answer(adapter: Adapter, kept: dict[int, Built], wanted: Sequence[int], job: str, *details: Any) -> Iterator[Any]:
    """`kept` has the builds of series of feeds. Only the first feed of a series comes with its model."""
    for key in kept.keys() - wanted:
        del kept[key]
    if job == "once":
        yield from _run(adapter, *details)
        return
    model, feed, key = details
    if model is not None:
        kept[key] = adapter.build(model)
    yield require_named_arrays(kept[key].run(feed))


def _run(
    adapter: Adapter, model: Any, earlier: Sequence[Mapping[str, Any]], feed: Mapping[str, Any], repeat: int
) -> Iterator[Any]:
    """Yields each run's outputs, and then, once the runtime has let go of the model, the nodes left to the CPU.

    Before those, if there are earlier feeds, it yields None after the build and after each of them. That tells which
    one a crash belongs to.
    """
    built = adapter.build(model)
    if earlier:
        yield None
    for other in earlier:
        built.run(other)
        yield None
    for _ in range(repeat):
        yield require_named_arrays(built.run(feed))
    on_cpu = built.on_cpu()
    del built
    yield on_cpu

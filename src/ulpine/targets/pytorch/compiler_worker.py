"""Compiles and runs small programs for the reducer. It is a process of its own, since some faults corrupt memory.

It reads requests from its input and answers each on its output. It needs only PyTorch.
"""

from __future__ import annotations

import io
import linecache
import os
import pickle
import sys
from typing import Any


def answer(source: str, dynamic: bool, options: dict[str, Any], inputs: list[Any]) -> Any:
    """The program's outputs and then its inputs, and the generated code."""
    import torch
    from torch._inductor.utils import run_and_get_code

    torch._dynamo.reset()
    scope: dict[str, Any] = {"torch": torch, "__name__": "repro"}
    linecache.cache["<repro>"] = len(source), None, source.splitlines(keepends=True), "<repro>"
    exec(compile(source, "<repro>", "exec", dont_inherit=True), scope)
    outputs, code = run_and_get_code(torch.compile(scope["program"], dynamic=dynamic, options=options), *inputs)
    return [x.cpu().clone() for x in (*outputs, *inputs)], "\n".join(code)


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    import torch

    while size := int.from_bytes(sys.stdin.buffer.read(8)):
        try:
            reply = answer(*torch.load(io.BytesIO(sys.stdin.buffer.read(size))))
        except Exception as error:  # a program that does not compile is not the fault that is sought
            reply = repr(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()

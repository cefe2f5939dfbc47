"""Mapping files into memory without running out of descriptors, of which each live mapping keeps one."""

from __future__ import annotations

import mmap
import sys
import weakref
from typing import BinaryIO

_MOST_DESCRIPTORS = 10240  # macOS calls its hard limit infinite, but may refuse more than this
_live: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def contents_of(file: BinaryIO) -> mmap.mmap | bytes:
    """The bytes of a file that is not empty, read-only: mapped while descriptors can be spared, and otherwise read."""
    if not _can_hold(2 * len(_live) + 2):  # half of them are left for pipes, runtimes and the user's program
        return file.read()
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _live.add(mapping)
    return mapping


def _can_hold(descriptors: int) -> bool:
    """Raises the process's soft limit if need be. On macOS it starts at 256, and a model may have a file per weight."""
    if sys.platform == "win32":  # a mapping keeps a handle, of which there are millions
        return True
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or descriptors <= soft:
        return True
    most = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
    if descriptors <= most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * descriptors, most), hard))
    return descriptors <= most

"""Files named `hf://OWNER/REPOSITORY[@REVISION]/PATH`, fetched into the Hugging Face cache."""

from __future__ import annotations

import errno
import os
import posixpath
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ulpine.errors import UsageError
from ulpine.graph.files import first_line

SCHEME = "hf://"
# As the hub's own tools write it. The revisions of pull requests and conversions may hold slashes; others encode them.
_ADDRESS = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?+(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]*))?/(?P<file>.+)",
    re.DOTALL,
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


def download(address: str) -> Path:
    parts = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
    if parts is None:
        raise UsageError(f"{address} names no file; write it as hf://OWNER/REPOSITORY/PATH.onnx.")
    revision = unquote(parts["revision"] or "") or None
    kind: dict[str, Any] = {"repo_type": parts["kind"]} if parts["kind"] else {}

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(parts["repository"], parts["file"], revision=revision, **kind))
    except errors.LocalEntryNotFoundError as error:
        raise UsageError(
            f"{address} is not in the cache and Hugging Face did not serve it; check the name and the connection."
        ) from error
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, ValueError) as error:
        raise UsageError(
            f"Hugging Face did not serve {address}; check the name, or run `hf auth login` if it is private."
        ) from error
    except Exception as error:  # the hub passes on the errors of its HTTP library, which differs between releases
        is_local = isinstance(error, OSError) and error.errno in _NO_ROOM
        remedy = "make room in the cache, or set HF_HOME to another" if is_local else "check the connection"
        raise UsageError(f"The download of {address} failed ({first_line(error)}); {remedy}, and try again.") from error


def folders_above(address: str) -> tuple[str, ...]:
    """From the folder of a file up to the root of its repository."""
    parts = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
    depth = parts["file"].count("/") + 1 if parts else 0
    return tuple(address.rsplit("/", level + 1)[0] for level in range(depth))


def sibling(address: str, relative: str) -> str:
    return posixpath.join(posixpath.dirname(address), relative)

"""Keeping the judge's work from reaching the program."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from ulpine.errors import NoReferenceError
from ulpine.judge.results import Place
from ulpine.targets.pytorch.journal import Journal

_log = logging.getLogger(__name__)


@contextmanager
def contained(journal: Journal, places: Sequence[Place], subject: str = "") -> Iterator[None]:
    """Whatever goes wrong in here leaves these places unjudged, and the program running."""
    try:
        with torch._C.DisableTorchFunction(), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            yield
    except NoReferenceError as error:
        journal.unjudged(places, str(error), subject)
    except MemoryError:
        journal.unjudged(places, "memory ran out", subject)
    except Exception as error:
        _log.debug("the judge failed", exc_info=True)
        journal.unjudged(places, f"Ulpine failed on it with {error!r:.200}; please report this", subject)

import os
import signal
from contextlib import ExitStack, closing
from functools import cache

import pytest

from ulpine.backends import open_backend

# Set before any test imports a runtime, and inherited by the workers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The tests run in parallel, on small tensors, where BLAS's own threads only compete.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module")
def real():
    """Opens a real backend by its spec, once for all the tests of a module."""
    with ExitStack() as stack:
        yield cache(lambda spec: stack.enter_context(closing(open_backend(spec))))

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def faulty():
    """A block in which one operator's kernel is `kernel(op, *args)`. An audit inside it sees only the result."""

    @contextmanager
    def block(target, kernel):
        class Faulty(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                return kernel(op, *args, **kwargs or {}) if op is target else op(*args, **kwargs or {})

        with Faulty():
            yield

    return block

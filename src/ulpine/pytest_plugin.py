"""The pytest plugin. It is loaded wherever Ulpine is installed, so it does nothing until a test asks for it."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import pytest

from ulpine import testing

if TYPE_CHECKING:
    from ulpine.backends import Backend
    from ulpine.report.summary import Report


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ulpine", "Ulpine")
    group.addoption(
        "--ulpine-on",
        action="append",
        metavar="BACKEND",
        help="A backend for assert_sound. Repeatable. By default, every installed runtime and every hardware GPU.",
    )
    group.addoption(
        "--ulpine-out",
        type=os.path.expanduser,  # a shell does not after `=`
        metavar="DIR",
        help="Where assert_sound writes repros. By default it writes none.",
    )
    group.addoption(
        "--ulpine-require",
        action="append",
        metavar="METRIC=VALUE",
        help="A floor for each assert_sound that sets none: top1, cosine or snr. Repeatable.",
    )
    group.addoption("--ulpine-audit", action="store_true", help="Audit the PyTorch code of every test.")
    parser.addini("ulpine_require", "Floors, one a line, unless --ulpine-require is given.", type="linelist")
    parser.addini("ulpine_on", "Backends for assert_sound, one a line, unless --ulpine-on is given.", type="linelist")


def pytest_configure(config: pytest.Config) -> None:
    out = config.getoption("ulpine_out")
    defaults = {
        "on": config.getoption("ulpine_on") or config.getini("ulpine_on"),
        "require": config.getoption("ulpine_require") or config.getini("ulpine_require"),
        "out": config.invocation_params.dir / out if out else None,  # tests change the working folder
    }
    config.addinivalue_line("markers", "ulpine_audit(allow=(), steps=None): audit the PyTorch code of this test")
    config.add_cleanup(partial(setattr, testing, "defaults", testing.defaults))
    testing.defaults = defaults


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """A test that is marked `ulpine_audit` fails where `ulpine audit` would not exit 0."""
    marker = pyfuncitem.get_closest_marker("ulpine_audit")
    if marker is None and not pyfuncitem.config.getoption("ulpine_audit"):
        return (yield)
    from ulpine.api.auditing import audit

    running = audit(name=pyfuncitem.nodeid, **{"out": testing.defaults["out"], **(marker.kwargs if marker else {})})
    try:
        with running:
            outcome = yield
    except Exception:
        pyfuncitem.add_report_section("call", "Ulpine", str(running.report))
        raise
    (result,) = running.report.results
    if result.exit_code and (marker or result.nodes):  # --ulpine-audit passes over a test that runs no operator
        pytest.fail(str(running.report), pytrace=False)
    return outcome


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "ulpine_backend" in metafunc.fixturenames:
        specs = testing.defaults["on"] or _installed()
        metafunc.parametrize("ulpine_backend", list(dict.fromkeys(specs)), indirect=True, scope="session")


@cache
def _installed() -> list[str]:
    from ulpine.backends import default_specs

    return default_specs()


@pytest.fixture(scope="session")
def ulpine_backend(request: pytest.FixtureRequest) -> Iterator[Backend]:
    """Each backend of --ulpine-on in turn, started once for all the tests."""
    from ulpine.backends import open_backend

    with closing(open_backend(request.param)) as backend:
        yield backend


@pytest.fixture
def assert_sound(ulpine_backend: Backend) -> Callable[..., Report]:
    """`ulpine.assert_sound`, in a test that runs once for each backend of --ulpine-on."""

    def on_this_backend(model: Any, on: Any = None, **options: Any) -> Report:
        __tracebackhide__ = True
        # A backend's time limit is set when it starts.
        backend = ulpine_backend.spec if "timeout" in options else ulpine_backend
        return testing.assert_sound(model, on or backend, **options)

    return on_this_backend

"""Calling a JavaScript module in headless Chromium."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Coroutine, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from playwright.async_api import Browser, Error, Page, async_playwright

from ulpine.errors import BackendError, UsageError
from ulpine.waiting import finished
from ulpine.web import STATIC
from ulpine.web.chromium import SETTING, launch_options
from ulpine.web.server import BLANK, Site

T = TypeVar("T")
REPLY = "reply.bin"  # the parcel to which a module PUTs the bytes of its answer
# Playwright would put its own words and a stack around the message. WebAssembly throws numbers as well as errors.
_CALL = """async ([module, name, given]) => {
    try {
        return { value: await (await import(`./${module}`))[name](...given) };
    } catch (error) {
        return { error: String(error?.message ?? error) };
    }
}"""

# On a busy machine, a browser that has just started may offer no adapter at the first request.
_AWAIT_GPU = """async () => {
    for (let tries = 0; navigator.gpu && tries < 4 && !(await navigator.gpu.requestAdapter()); tries++) {
        await new Promise((resume) => setTimeout(resume, 500));
    }
}"""


class Tab:
    """One page, on which `module` from the static folder is loaded. `folder` is served to it."""

    def __init__(self, module: str, folder: Path = STATIC) -> None:
        self.failed = False  # since the page was opened
        self._module = module
        self._site = Site(folder)
        self._site.parcels.update({name: (STATIC / name).read_bytes() for name in (module, "player.js")})
        # Playwright's blocking interface refuses to start where an event loop runs, as in a notebook.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._opened = AsyncExitStack()
        weakref.finalize(self, _close, self._opened, self._loop, self._site)
        self._playwright = self._wait(self._opened.enter_async_context(async_playwright()))
        self._browser = self._launch()
        self._page = self._wait(self._open_page())

    @property
    def version(self) -> str:
        return self._browser.version

    def call(self, name: str, *given: Any, parcels: Mapping[str, bytes] | None = None) -> tuple[Any, bytes]:
        """What the module's function returns, and the bytes that it sent. It can fetch the `parcels` meanwhile."""
        lent = {**(parcels or {}), REPLY: b""}
        self._site.parcels.update(lent)
        try:
            answer = self._wait(self._page.evaluate(_CALL, [self._module, name, list(given)]))
        except Error as error:
            answer = {"error": f"the browser failed: {_first_line(error)}"}
        finally:
            returned = {name: self._site.parcels.pop(name) for name in lent}
        if "error" in answer:
            self.failed = True
            raise BackendError(answer["error"])
        return answer["value"], returned[REPLY]

    def reopen(self) -> None:
        """A failure may leave a lost device or a broken WebAssembly heap behind, which only a new page is rid of."""
        with suppress(Error):
            self._wait(self._page.close())
        if not self._browser.is_connected():
            self._browser = self._launch()
        self._page = self._wait(self._open_page())
        self.failed = False

    def _launch(self) -> Browser:
        options = launch_options()
        try:
            browser = self._wait(self._playwright.chromium.launch(**options))
        except Error as error:
            raise UsageError(
                f"{options['executable_path']} did not start ({_first_line(error)}); "
                f"set {SETTING} to a Chromium, Chrome or Edge that does."
            ) from None
        self._opened.push_async_callback(browser.close)
        return browser

    async def _open_page(self) -> Page:
        page = await self._browser.new_page()
        await page.goto(self._site.url + BLANK, timeout=0)
        await page.evaluate(_AWAIT_GPU)
        return page

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return finished(asyncio.run_coroutine_threadsafe(work, self._loop)).result()


def _close(opened: AsyncExitStack, loop: asyncio.AbstractEventLoop, site: Site) -> None:
    # The collector may call this on the loop's own thread, so the wait has an end.
    with suppress(Error, TimeoutError):
        asyncio.run_coroutine_threadsafe(opened.aclose(), loop).result(10)
    loop.call_soon_threadsafe(loop.stop)
    site.close()


def _first_line(error: Error) -> str:
    return error.message.partition("\n")[0]

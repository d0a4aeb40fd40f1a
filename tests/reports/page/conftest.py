import copy
import json
import os
import re
import shutil
from contextlib import contextmanager

import pytest

from benchmarks.report_size import made_up_run, raw_files
from reports.analysis.cells import analyse
from reports.regression.nightly.nights import Night


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    out = tmp_path_factory.mktemp("page")
    folder = made_up_run(
        out,
        engines=["vllm", "sglang"],
        models=["big", "small"],
        shapes=[(128, 128), (1024, 128)],
        loads=[1, 4, 16],
        repeats=3,
        requests=32,
        slo="tpot.p95<5.6ms",
    )
    results = analyse(folder)
    return results, raw_files(out, results)


@pytest.fixture
def results(stored):
    """Two engines, models and shapes at three loads. sglang is a fifth slower than vllm. Free to be changed."""
    return copy.deepcopy(stored[0])


@pytest.fixture
def records(stored):
    return dict(stored[1])


@pytest.fixture
def find(results):
    def one(label, load, data="in_out_128_128", model="big"):
        wanted = (label, load, data, model)
        return next(cell for cell in results.cells if (cell.label, cell.concurrency, cell.data, cell.model) == wanted)

    return one


@pytest.fixture
def nights():
    def four(results):
        """The last cell is invalid on the second night, and its TTFT regresses on the fourth."""
        history = [Night(copy.deepcopy(results), set()) for _ in range(4)]
        for day, night in enumerate(history, 1):
            night.results.run.id = f"night-{day}"
            night.results.run.started_at = f"2026-01-0{day}T03:00:00+00:00"
        history[1].results.cells[-1].valid = False
        history[3].regressions.add((results.cells[-1].id, "ttft_ms.p50"))
        history[2].accepted.add(results.cells[-1].id)
        return history

    return four


@pytest.fixture
def payload():
    return lambda html: json.loads(re.search(r'id="data">(.*?)</script>', html, re.DOTALL)[1])


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: playwright keeps an event loop running, which would break others' asyncio.run."""
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    with api.sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=program,
            args=["--disable-background-networking", *(["--no-sandbox"] if os.geteuid() == 0 else [])],
            timeout=120_000,
        )
        yield chromium
        chromium.close()


@pytest.fixture(scope="module")
def visit(browser, tmp_path_factory):
    """Opens a page from a file. Any console message, script error or further request fails the test."""

    @contextmanager
    def opened(html, fragment="", **options):
        path = tmp_path_factory.mktemp("visit") / "results.html"
        path.write_text(html, "utf-8")
        complaints = []
        with browser.new_context(offline=True, **options) as context:
            page = context.new_page()
            page.set_default_timeout(120_000)
            page.on("console", lambda message: complaints.append(message.text))
            page.on("pageerror", lambda error: complaints.append(error.stack))
            page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
            page.goto(path.as_uri() + fragment)
            assert not complaints
            yield page
        assert not complaints

    return opened

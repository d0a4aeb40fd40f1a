"""The page in real Chromium. Loading plotly is slow, so a test does several things in its page, or shares one."""

import copy
import dataclasses
from itertools import combinations

import pytest
from msgspec import structs

from reports.analysis.ranking import leads
from reports.page import render
from reports.regression.nightly.job import add_night
from reports.regression.nightly.nights import read_history
from reports.results import Agreement, Capacity, Distribution
from reports.store import run_folder
from reports.store.records import Failure, Finding, Series, Skipped
from reports.store.trial_file import read_trial

MARKUP = "</script><img src=x id=made><a href='x'>%{x} &amp; \"{{7*7}}\" <!--"


def traces(page, chart):
    drawn = page.evaluate("id => document.getElementById(id).data.map(({name, x, y}) => ({name, x, y}))", chart)
    return {trace["name"]: trace for trace in drawn}


def choose(page, name, value):
    page.select_option(f'[name="{name}"]', value)


def column(page, index):
    return page.locator(f"#cell-table tbody:not([hidden]) tr:first-child > :nth-child({index})").all_inner_texts()


def test_selectors_change_the_chart_and_live_in_the_url(visit, results, find):
    find("vllm", 4).valid = False
    find("sglang", 4).metrics.e2e_ms = Distribution()
    with visit(render(results)) as page:
        drawn = traces(page, "tradeoff-plot")
        assert drawn["vllm"]["y"] == pytest.approx([find("vllm", load).metrics.e2e_ms.p50 for load in (1, 16)])
        assert drawn["vllm (not ranked)"]["y"] == pytest.approx([find("vllm", 4).metrics.e2e_ms.p50])
        assert drawn["Pareto front"]["x"] == drawn["vllm"]["x"]
        assert len(drawn["sglang"]["y"]) == 2, "a missing latency is no point"
        assert page.locator("#tradeoff-plot .errorbar path").count() == 8

        chosen = {"model": "small", "workload": "1,024 in, 128 out", "metric": "ttft_ms", "percentile": "p99"}
        for name, value in (chosen | {"throughput": "requests_per_s"}).items():
            choose(page, name, value)
        page.locator("#tradeoff-legend button", has_text="vllm").press("Enter")
        page.click("nav a[href='#cells']")
        page.reload()
        cells = [find("sglang", load, "in_out_1024_128", "small") for load in (1, 4, 16)]
        drawn = traces(page, "tradeoff-plot")
        assert "vllm" not in drawn
        assert drawn["sglang"]["y"] == pytest.approx([cell.metrics.ttft_ms.p99 for cell in cells])
        assert drawn["sglang"]["x"] == pytest.approx([cell.metrics.requests_per_s for cell in cells])
        assert page.text_content("#tradeoff-plot .ytitle") == "TTFT p99 (ms)"

        page.evaluate("location.hash = 'model=gone&metric=gone&ttft-max=words&sort=gone&at=gone&theme=gone'")
        page.wait_for_selector("#tradeoff-caption:has-text('big')")
        assert len(traces(page, "tradeoff-plot")["vllm"]["x"]) == 2


def test_the_slo_filters_from_due_and_names_the_best_rate(visit, results, find):
    late = find("vllm", 16).metrics
    late.ttft_from_due_ms = structs.replace(late.ttft_from_due_ms, p99=5000)  # its plain TTFT stays small
    find("sglang", 16).warnings = [Finding("saturated", "The backlog grew.")]
    with visit(render(results)) as page:
        assert not page.is_visible("#slo-result")
        page.fill("[name=ttft-max]", "1000")
        drawn = traces(page, "tradeoff-plot")
        assert (len(drawn["vllm"]["x"]), len(drawn["sglang"]["x"])) == (2, 3)
        for row, label in zip(page.locator("#slo-rows tr").all_inner_texts(), ("vllm", "sglang"), strict=True):
            assert row.split()[:2] == [label, f"{find(label, 4).metrics.requests_per_s:#.3g}"]

        page.fill("[name=ttft-max]", "0.001")
        assert "No cell meets this SLO" in page.text_content("#tradeoff-plot")
        assert page.inner_text("#slo-rows").count("No measured load meets this SLO") == 2

        page.click("#slo-run")
        met = sum(find(label, load).slo_met for label in ("vllm", "sglang") for load in (1, 4, 16))
        assert 0 < met < 6
        assert f"{met} of 6 cells meet the SLO" in page.inner_text("#tradeoff-caption")
        assert "tpot-at=p95&tpot-max=5.6" in page.url
        page.click("#slo-clear")
        assert len(traces(page, "tradeoff-plot")["vllm"]["x"]) == 3


def test_heat_map_cell_table_and_history(visit, results, records, nights, find):
    history = nights(results)
    find("sglang", 16, "in_out_1024_128").valid = False
    find("vllm", 1).metrics.requests_per_s = None
    with visit(render(results, records, history)) as page:
        choose(page, "grid-load", "concurrency x16")
        for baseline, other in (("vllm", "sglang"), ("sglang", "vllm")):
            choose(page, "baseline", baseline)
            ratio = leads.ratio(find(other, 16), find(baseline, 16), "output_tokens_per_s")
            measured, invalid = page.locator(".heat td").all_inner_texts()
            assert float(measured[:4]) == pytest.approx(ratio.value, abs=0.006)
            assert invalid == ""

        cell = find("sglang", 4)
        choose(page, "cell", cell.id)
        curve = traces(page, "cell-ttft_ms")["TTFT"]
        assert curve["x"][curve["y"].index(50)] == pytest.approx(cell.repeats[0].metrics.ttft_ms.p50, rel=1e-4)
        assert set(traces(page, "cell-timeline")["Generating"]["y"]) == {None, *range(1, 33)}
        assert set(traces(page, "cell-queue")) == {"running", "waiting"}
        titles = page.locator(".plot .xtitle, .plot .ytitle").all_text_contents()
        assert len(titles) == 2 * page.locator(".plot").count()
        assert all(title.endswith(")") for title in titles), "every axis has a unit"

        for descending in (False, True):
            page.press("th[data-key=requests_per_s] button", "Enter")
            *rates, missing = column(page, 5)
            rates = [float(text.split()[0]) for text in rates]
            assert (rates, missing) == (sorted(rates, reverse=descending), "-")
        choose(page, "only-verdict", "invalid")
        assert column(page, 1) == ["sglang"]
        page.press("#cell-table tbody:not([hidden]) summary", "Enter")
        page.click("#cell-table tbody:not([hidden]) button[data-cell]")
        assert "invalid" in page.inner_text("#cell-title")

        drawn = traces(page, "history-plot")
        assert drawn["Regression"]["x"] == ["2026-01-04 03:00:00"]
        assert drawn["Accepted as a new baseline"]["x"] == ["2026-01-03 03:00:00"]
        assert "Accepted as a new baseline: 2026-01-03 03:00:00 UTC (1 cell)." in page.inner_text("#history")
        assert [value is None for value in drawn["sglang"]["y"]] == [False, True, False, False]
        choose(page, "history-metric", "output_tokens_per_s")
        assert "Regression" not in traces(page, "history-plot")


def test_users_text_stays_text_on_a_dark_phone(visit, results, records, nights):
    for cell in results.cells:
        cell.label, cell.model, cell.hardware = cell.label + MARKUP, MARKUP + cell.model * 40, MARKUP
        cell.rate_type, cell.reproduce, cell.settings, cell.errors = MARKUP, MARKUP, {MARKUP: MARKUP}, {MARKUP: 1}
        cell.warnings = [Finding(MARKUP, MARKUP)]
    results.cells[-2].data = results.run.command = results.run.name = MARKUP
    results.run.skipped = [Skipped(MARKUP, MARKUP, MARKUP)]
    named = {"label": MARKUP, "model": MARKUP}
    results.failures = [Failure(**named, repeat=0, message=MARKUP, log=MARKUP, log_tail=MARKUP)]
    results.agreement = [Agreement(**named, score=1, note=MARKUP)]
    results.capacity = [Capacity(**named, data=MARKUP, hardware=MARKUP, gpus=1, slo=MARKUP, low=1, high=2, probes=2)]
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    with visit(render(results, records, nights(results)), **phone) as page:
        page.evaluate("Plotly.Fx.hover('tradeoff-plot', [{curveNumber: 1, pointNumber: 0}])")
        assert f"vllm{MARKUP}" in page.text_content("#tradeoff-plot .hovertext")
        assert page.locator("#made, img, a:not([href^='#'])").count() == 0
        assert f"vllm{MARKUP}" in page.inner_text("h1")
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        def vllm_colours():
            in_table = page.locator("#cell-table .mark").first.evaluate("i => getComputedStyle(i).backgroundColor")
            return {in_table, page.evaluate("document.getElementById('tradeoff-plot').data[1].marker.color")}

        dark = vllm_colours()
        page.click("#theme")
        assert len(dark) == len(vllm_colours()) == 1
        assert dark != vllm_colours()


def test_the_tables_need_no_javascript(visit, results, records, find):
    with visit(render(results, records), java_script_enabled=False) as page:
        assert "vllm leads in throughput" in page.inner_text("#answer")
        assert len(column(page, 1)) == len(results.cells)
        assert page.locator("select:visible, .plot:visible, button:visible").count() == 0
        assert find("vllm", 1).reproduce not in page.inner_text("#cells")
        page.locator("#cell-table summary").first.click()
        assert find("vllm", 1).reproduce in page.inner_text("#cells")


SHORT, LONG, OPPOSITE = "in_out_128_128", "in_out_1024_128", "in_out_128_1024"


@pytest.fixture(scope="module")
def awkward(stored, tmp_path_factory):
    """Results with all that the page must not confuse, by label, concurrency and workload; and their page."""
    results, records, folder = copy.deepcopy(stored[0]), dict(stored[1]), tmp_path_factory.mktemp("awkward")
    results.cells = [cell for cell in results.cells if cell.model == "big"]
    for day in range(3):  # with one repeat, the gate cannot rule a slowdown out
        night = copy.deepcopy(results)
        night.run.id, night.run.started_at = f"night-{day}", f"2026-01-0{day + 1}T03:00:00+00:00"
        for cell in night.cells:
            cell.repeats = cell.repeats[:1]
            cell.metrics.output_tokens_per_s *= (1, 1.04, 0.98)[day]
        add_night(folder / "history", night)
    cells = {(cell.label, cell.concurrency, cell.data): cell for cell in results.cells}
    for label, engine in {"vllm-fp8": "vllm", "vllm-threaded": "vllm-threaded", "awq": "llmeng"}.items():
        for (rival, load, data), cell in [*cells.items()]:
            if (rival, load) == ("sglang", 16):
                changes = {"id": f"{label}-{data}", "label": label, "engine": engine}
                cells[label, load, data] = structs.replace(copy.deepcopy(cell), **changes)
    cells["vllm", 1, OPPOSITE] = structs.replace(cells["vllm", 1, LONG], id="opposite", data=OPPOSITE)
    cells["sglang", 1, LONG].valid, cells["sglang", 1, LONG].problems = False, [Finding("client_bound", "It lagged.")]
    cells["awq", 16, SHORT].metrics.tpot_ms = Distribution()
    for label in ("vllm", "vllm-fp8"):  # their 32 requests were all sent at once
        cells[label, 16, SHORT].planned_requests = 16

    trial, raw = read_trial(records[cells["vllm", 1, SHORT].id])
    end = raw.ended.max()
    raw = dataclasses.replace(raw, events=raw.events.copy())
    raw.events[-2] = raw.events[-1] - 0.00005  # so that the gaps span two decades
    trial.series = {
        "waiting": Series([-0.1, end + 0.1], [0, 0]),
        "kv_usage": Series([-0.1, 1, 2, end - 1], [0, 1, 1, 1]),
    }
    records[cells["vllm", 1, SHORT].id] = run_folder.write_trial(folder, trial, raw)
    results.cells = [*cells.values()]
    return cells, render(results, records, read_history(folder / "history"))


@pytest.fixture(scope="module")
def shared_page(visit, awkward):
    with visit(awkward[1], permissions=["clipboard-read", "clipboard-write"]) as page:
        yield page


def open_address(page, fragment):
    page.evaluate("to => new Promise(done => { onhashchange = done; location.hash = to })", fragment)


@pytest.fixture
def page(shared_page, request):
    open_address(shared_page, f"test={request.node.name}")
    return shared_page


def click_point(page, cell):
    page.locator("#tradeoff-plot").scroll_into_view_if_needed()
    page.evaluate(
        "id => document.getElementById('tradeoff-plot').emit('plotly_click', {points: [{customdata: id}]})", cell.id
    )


def in_sight(locator):
    return locator.evaluate(
        "node => { const {width, top, left, bottom, right} = node.getBoundingClientRect();"
        "return width > 0 && top >= 0 && left >= 0 && bottom <= innerHeight && right <= innerWidth }"
    )


def test_the_standings_are_the_first_screen(page):
    page.evaluate("scrollTo(0, 0)")
    assert in_sight(page.locator(".standings .sentence")) and in_sight(page.locator(".standing").first)
    assert not page.is_visible("#workloads .headline")
    assert "awq llmeng" in page.inner_text(".standing"), "a label says whose it is"


def test_back_returns_to_where_a_cell_was_opened(page, awkward):
    page.locator("#tradeoff-plot").scroll_into_view_if_needed()
    before = page.url, page.evaluate("scrollY")
    point = page.locator("#tradeoff-plot .trace .point").last.bounding_box()
    page.mouse.click(point["x"] + point["width"] / 2, point["y"] + point["height"] / 2)
    page.wait_for_url("**at=cell*")
    page.go_back()
    assert (page.url, page.evaluate("scrollY")) == before

    page.locator("#cell-table summary").first.click()
    button = page.locator("#cell-table button[data-cell]").first
    button.click()
    assert in_sight(page.locator("#cell-title"))
    page.go_back()
    assert in_sight(button)
    page.locator("#cell-table summary").first.click()


def test_an_address_keeps_the_zoom(page):
    def x_range():
        return page.evaluate("document.getElementById('tradeoff-plot').layout.xaxis.range")

    page.locator("#tradeoff-plot").scroll_into_view_if_needed()
    whole, box = x_range(), page.locator("#tradeoff-plot").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 250, steps=2)
    page.mouse.up()
    page.wait_for_url("**zoom-tradeoff-plot=*")
    zoomed, address = x_range(), page.url.partition("#")[2]
    open_address(page, "zoom-tradeoff-plot=a,b,c,d")
    assert x_range() == whole != zoomed
    open_address(page, address)
    assert x_range() == pytest.approx(zoomed)
    page.click("#tradeoff-plot .zoom-out")
    assert x_range() == whole and "zoom-" not in page.url


def test_a_point_without_records_opens_its_cell_and_says_what_is_missing(page, awkward):
    click_point(page, awkward[0]["vllm-threaded", 16, SHORT])
    assert in_sight(page.locator("#cell-no-records")) and "vllm-threaded" in page.inner_text("#cell-title")
    assert page.locator("#cell .plot:visible").count() == 0


def test_a_cell_shows_its_verdict_and_a_command_that_the_keyboard_can_copy(page, awkward):
    cell = awkward[0]["sglang", 1, LONG]
    choose(page, "cell", cell.id)
    assert "invalid" in page.inner_text("#cell-title") and "It lagged." in page.inner_text("#cell-facts")
    page.focus("[name=cell]")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.textContent") == cell.reproduce
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.wait_for_selector("#cell-facts button:has-text('Copied')")
    assert page.evaluate("navigator.clipboard.readText()") == cell.reproduce


def test_history_gives_the_verdict_of_the_gate(page):
    text = page.inner_text("#history")
    assert "latest run: Undecided" in text and "3 runs: 3 undecided." in text and "with no regression" not in text


@pytest.mark.parametrize(
    ("facet", "value", "wanted"),
    [
        ("verdict", "valid", lambda cell: cell.valid),
        ("engine", "vllm", lambda cell: cell.label in ("vllm", "vllm-fp8")),
        ("engine", "llmeng", lambda cell: cell.label == "awq"),
        ("setting", "vllm", lambda cell: cell.label == "vllm"),
        ("load", "concurrency x1", lambda cell: cell.concurrency == 1),
        ("workload", "128 in, 1,024 out", lambda cell: cell.data == OPPOSITE),
    ],
)
def test_a_filter_matches_whole_values(page, awkward, facet, value, wanted):
    choose(page, f"only-{facet}", value)
    labels = [text.split()[0] for text in column(page, 1)]
    assert sorted(labels) == sorted(cell.label for cell in awkward[0].values() if wanted(cell))


def best_rates(page):
    return {row.split()[0]: row for row in page.locator("#slo-rows tr").all_inner_texts()}


def test_an_slo_limit_may_have_a_decimal_comma(page):
    def met(text):
        page.fill("[name=tpot-max]", text)
        return page.inner_text("#tradeoff-caption")

    assert met("5,5") == met("5.5") != met("55")
    assert "meet the SLO" not in met("1,500") and "1500 or as 1.5" in page.inner_text("#slo-error")
    assert "meet the SLO" not in met("5x") and not page.is_visible("#slo-result")


def test_a_missing_figure_misses_no_slo_and_a_burst_is_no_rate(page, awkward):
    page.fill("[name=tpot-max]", "100")
    rates = best_rates(page)
    assert "Not judged" in rates["awq"] and "8 of 8 cells meet the SLO · 1 lack" in page.inner_text("#tradeoff-caption")
    assert "one-off burst" in rates["vllm-fp8"] and "concurrency x4" in rates["vllm"] and "x16" in rates["sglang"]


def test_the_slos_answer_appears_in_sight(page):
    page.locator("[name=ttft-max]").evaluate("input => input.scrollIntoView({block: 'end'})")
    page.fill("[name=ttft-max]", "100")
    assert in_sight(page.locator("#slo-rows")) and in_sight(page.locator("[name=ttft-max]"))


def test_no_line_is_drawn_where_no_sample_was_taken(page, awkward):
    choose(page, "cell", awkward[0]["vllm", 1, SHORT].id)
    assert traces(page, "cell-queue")["waiting"]["y"] == [] and "No sample" in page.text_content("#cell-queue")
    assert traces(page, "cell-kv")["kv_usage"]["y"] == [100, 100, None, 100]


def test_a_small_logarithmic_axis_keeps_its_ticks_apart(page, awkward):
    choose(page, "cell", awkward[0]["vllm", 1, SHORT].id)
    assert page.locator("#cell-itl_ms .xtick").all_text_contents() == ["0.1", "1", "10"]


def test_labels_of_one_engine_differ_in_colour(page):
    colours = page.locator(".standing .mark").evaluate_all(
        "marks => Object.fromEntries(marks.map(i => [i.parentNode.textContent, getComputedStyle(i).backgroundColor]))"
    )
    assert len(set(colours.values())) == len(colours) > 2
    chart = page.evaluate(
        "Object.fromEntries(document.getElementById('tradeoff-plot').data.map(t => [t.name, t.line]))"
    )
    assert chart["vllm"]["color"] != chart["vllm-fp8"]["color"]


def test_a_merges_legend_says_which_namesake_is_quantized(visit, results, find):
    plain, quantized = find("vllm", 16), find("sglang", 16)
    plain.label = "vllm (20260101-030000-aaaaaaa)"
    quantized.label, quantized.engine = "vllm (20260102-030000-bbbbbbb)", "vllm"
    quantized.settings = {"quantization": "fp8"}
    results.cells = [plain, quantized]
    with visit(render(results)) as page:
        for where in ("#tradeoff-legend", "#cell-table"):
            names = page.locator(f"{where} .engine").all_inner_texts()
            assert sorted(names) == ["vllm quantization=fp8 · run bbbbbbb", "vllm run aaaaaaa"]


def test_a_phone_shows_every_verdict_and_no_header_covers_another(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth == 390")
    boxes = "nodes => nodes.map(node => node.getBoundingClientRect().toJSON()).filter(box => box.width)"
    assert max(box["right"] for box in page.locator("#cell-table summary").evaluate_all(boxes)) <= 390
    page.locator("#cell-table").evaluate("table => table.parentNode.scrollTo(150, 0)")
    for one, other in combinations(page.locator("thead th > *").evaluate_all(boxes), 2):
        apart = (one[end] <= other[start] + 1 for start, end in (("left", "right"), ("top", "bottom")))
        assert any(apart) or one["left"] >= other["right"] - 1 or one["top"] >= other["bottom"] - 1
    page.set_viewport_size({"width": 1280, "height": 720})


def test_six_requests_make_no_lead(visit, make):
    trials = [(trial, rows[:3]) for trial, rows in make.paced("a", [1.58, 1.6]) + make.paced("b", [1, 1.01])]
    with visit(render(make.results(trials)), java_script_enabled=False) as page:
        text = page.inner_text("#answer")
    assert "a is ahead in latency, 1.58x" in text and "too few requests" in text and "leads" not in text

"""The page in real Chromium. Loading plotly is slow, so each test opens one page and does several things in it."""

import pytest
from msgspec import structs

from reports.analysis.ranking import leads
from reports.page import render
from reports.results import Agreement, Capacity, Distribution
from reports.store.records import Failure, Finding, Skipped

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

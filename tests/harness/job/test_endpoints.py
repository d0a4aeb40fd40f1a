"""Whole runs against the simulated engine: APIs, keys, rate limits and budgets."""

import json
import re
import select
import socket
import zlib
from itertools import pairwise

import pytest

from engines.redact import redact
from engines.server.ask import key_remedy
from engines.spec import Engine
from harness.job.budget import Budget
from workloads.request import Request

SHORT = "--data in_out_48_8 --requests 4 --warmup 0"


def logged(harness, name):
    return [json.loads(line) for line in (harness.folder / name).read_text().splitlines()]


def test_each_server_gets_its_own_api_key_headers_and_body(harness, sim):
    keys = {"A": "first-secret", "B": "second-secret", "T": "third-secret"}
    a = sim("--log a.log --api-key-env A --adapter x --adapter y", keys)
    b = sim("--log b.log --api-key-env B --adapter x --adapter y --eos-after 3", keys)
    output = harness.run(
        f"--url a={a}/v1/responses?code=fourth-secret --url b={b} --set b.api=messages --set a.api_key_env=A "
        "--set b.api_key_env=B --set a.headers=X-Team=${T} --set b.body=top_k=5 --sampling temperature=0.7 "
        "--data in_out_48_8:models=x,y --requests 4 --warmup 1",
        env=keys,
    )
    for name, path, header, key in (
        ("a.log", "/v1/responses", "authorization", b"Bearer first-secret"),
        ("b.log", "/v1/messages", "x-api-key", b"second-secret"),
    ):
        lines = logged(harness, name)
        assert [line["body"]["model"] for line in lines[-4:]] == list("xyxy")
        for line in lines:
            assert (line["path"], line["header_crcs"][header], line["body"]["temperature"]) == (
                path,
                zlib.crc32(key),
                0.7,
            )
            assert ("x-team" in line["header_crcs"]) == ("top_k" not in line["body"]) == (name == "a.log")
    first, second = harness.cells
    assert first["valid"] and second["valid"] and first["sampling"] == {"temperature": 0.7}
    assert [(cell["tokens"]["input"], cell["tokens"]["output"]) for cell in harness.cells] == [(192, 32), (192, 12)]
    assert {"ignore_eos_rejected", "unequal_work"} <= harness.codes(second, "warnings")
    assert all(each["score"] is None and "sample" in each["note"] for each in harness.results["agreement"])
    assert "--sampling" in first["reproduce"] and "models=x,y" in first["reproduce"]
    files = [path for path in (harness.folder / "results").rglob("*") if path.is_file()]
    assert "-secret" not in output and not [path for path in files if b"-secret" in path.read_bytes()]


def test_a_closed_loop_waits_as_told_and_sends_nothing_again(harness, sim):
    url = sim("--log log --fault http-429 --fault-share 0.5 --retry-after 0.3 --fault-after 1")
    harness.run(f"--url {url} {SHORT} --sampling temperature=1", status=1)
    [cell] = harness.cells
    assert cell["requests"] == {"sent": 4, "succeeded": 2, "failed": 2, "throttled": 2, "unfinished": 0}
    assert "rate_limited" in harness.codes(cell)
    lines = [line for line in logged(harness, "log") if line["body"]["max_tokens"] == 8]
    assert len({str(line["body"]["prompt"]) for line in lines}) == len(lines) == 4
    assert max(after["arrived"] - before["arrived"] for before, after in pairwise(lines)) >= 0.3


def test_a_budget_holds_with_probes_and_across_a_resume(harness, sim):
    def spent():
        sizes = ((body["prompt"], body["max_tokens"]) for body in harness.bodies("log"))
        return sum(len(prompt if isinstance(prompt, list) else prompt.split()) + asked for prompt, asked in sizes)

    flags = (
        f"--url {sim('--log log --ttft-ms 1 --itl-ms 0')} --data in_out_48_8 --concurrency 2 --duration 20 --repeats 2"
    )
    assert "--token-budget" in harness.run(f"{flags} --token-budget 2000", status=1)
    assert 1800 < spent() <= 2000 and "over_budget" in harness.codes(harness.cells[0])
    harness.run(f"{flags} --token-budget 3000 --resume", status=1)
    assert 2800 < spent() <= 3000


def test_a_dry_run_counts_the_tokens(harness):
    output = harness.run(
        "--url a=localhost:1 --model m --data in_out_48_8 --requests 10 --warmup 2 --repeats 3 --dry-run"
    )
    assert "a: 2,016 tokens" in output


@pytest.mark.parametrize("prompt", ["word " * 100, [{"role": "user", "content": [{"text": "word " * 100}]}]])
def test_a_prompt_of_unknown_length_is_charged_generously_and_one_host_has_one_budget(tmp_path, prompt):
    def budget(url):
        return Budget(450, tmp_path, Engine(name="url", label=url, model="m", url=url))

    session = [Request(prompt, None, 10)]
    assert [budget(url).admit(session) for url in ("localhost:1", "localhost:1/v1", "localhost:2")] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("api", ["embeddings", "rerank"])
def test_batches_have_their_own_figures_ranking_and_agreement(harness, sim, api):
    flags = {"a": "--ttft-ms 2", "b": "--ttft-ms 30", "odd": "--reply other"}
    urls = [f"--url={name}={sim(f'{own} --itl-ms 0 --log {name}')}" for name, own in flags.items()]
    load = "--data input=16:batch=4 --concurrency 2 --requests 10 --warmup 0 --price-per-hour 3.6"
    output = harness.run(f"--api {api} {load}", *urls)
    for cell in harness.cells:
        metrics = cell["metrics"]
        assert cell["valid"] and cell["tokens"]["input"] == 40 * (32 if api == "rerank" else 16)
        assert metrics["inputs_per_s"] == pytest.approx(4 * metrics["requests_per_s"]) and metrics["e2e_ms"]["n"] == 10
        assert metrics["cost_per_million_input_tokens"] == pytest.approx(1000 / metrics["total_tokens_per_s"])
        assert {
            metrics["output_tokens_per_s"],
            *(metrics[f"{name}_ms"]["p50"] for name in ("ttft", "tpot", "itl")),
        } == {None}
    assert {line["path"] for line in logged(harness, "a")} == {f"/v1/{api}"}
    assert [each["label"] for each in harness.results["agreement"] if each["score"] < 1] == ["odd"]
    assert [row["label"] for row in harness.results["standings"][0]["rows"]][-1] == "b"
    assert "inputs/s" in output and not re.search("TTFT|Output throughput|prefill|harness eval", output)


def test_a_server_that_counts_no_image_is_not_ranked(harness, sim):
    urls = f"--url sees={sim('--log sees')} --url blind={sim('--log blind --image-tokens 0')}"
    harness.run(f"{urls} --data in_out_48_8:images=2:image_size=32x32 --requests 2 --warmup 0")
    assert harness.bodies("sees")[-2:] == harness.bodies("blind")[-2:]
    assert [cell["tokens"]["input"] for cell in harness.cells] == [2 * (48 + 128), 2 * 48]
    assert ["images_uncounted" in harness.codes(cell, "warnings") for cell in harness.cells] == [False, True]


def test_a_rows_image_is_never_fetched_and_a_marker_does_not_pass_for_it(harness, sim):
    with socket.create_server(("127.0.0.1", 0)) as host:
        address = f"http://127.0.0.1:{host.getsockname()[1]}/cat.png"
        (harness.folder / "rows.jsonl").write_text(json.dumps({"prompt": "What is it?", "image": address}))
        urls = f"--url sees={sim('--log sees')} --url blind={sim('--image-tokens 0')}"
        harness.run(f"{urls} --data rows.jsonl:output=4 --requests 2 --warmup 0")
        assert not select.select([host], [], [], 0)[0] and address in str(harness.bodies("sees")[-1])
    sees, blind = (harness.codes(cell, "warnings") for cell in harness.cells)
    assert "images_repeated" in sees and "images_uncounted" in blind - sees


def test_a_load_that_fits_its_budget_is_not_cut_short_by_the_estimates(harness, sim):
    """Each request has 120 tokens, and is charged over 4,000 until its reply."""
    flags = "--data in_out_48_8:images=1:image_size=16x16 --requests 30 --warmup 0 --token-budget 50000"
    harness.run(f"--url {sim('--ttft-ms 1 --itl-ms 0')} {flags}")
    assert harness.cells[0]["requests"]["succeeded"] == 30


def test_a_dry_run_estimates_a_files_tokens_without_a_tokenizer(harness):
    (harness.folder / "rows.txt").write_text("x" * 400)
    flags = "--url a=localhost:1 --model hosted --data rows.txt:output=50 --requests 10 --warmup 0 --repeats 2"
    assert "a: about 3,000 tokens" in harness.call("run", *flags.split(), "--dry-run")


@pytest.mark.parametrize(
    ("server", "data"),
    [
        ("/v1/embeddings", "input=128:batch=16"),
        (" --set api=embeddings", "input=128:batch=16"),
        (" --set api=embeddings --set api=embeddings", "input=128:batch=16"),
        (" --api embeddings --set a.api=chat", "in_out_128_1024"),
    ],
)
def test_the_default_data_suits_the_api_however_that_is_named(harness, server, data):
    assert f"cell: {data}" in harness.run(f"--url a=localhost:1{server} --model m --dry-run")


def test_azure_gets_its_header_and_query_and_need_not_list_the_deployment(harness, sim):
    url = f"{sim('--log log')}/v1/responses?api-version=2025-04-01-preview"
    harness.run(f"--url {url} --model mine --api-key-env A {SHORT}", env={"A": "first-secret"})
    line = logged(harness, "log")[-1]
    assert (line["body"]["model"], line["header_crcs"]["api-key"]) == ("mine", zlib.crc32(b"first-secret"))
    assert "unlisted_model" not in harness.codes(harness.cells[0], "warnings")


def test_the_remedy_for_a_refused_key_is_not_masked():
    remedy = key_remedy(Engine(name="url", label="a", model="m", headers={"Authorization": "Bearer ${MY_KEY}"}))
    assert "headers='NAME=${MY_KEY}'" in redact(remedy)

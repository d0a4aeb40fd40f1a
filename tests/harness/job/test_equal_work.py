"""Whole runs against the simulated engine: every engine gets the same work, or its cell says that it did not."""

import json

from tokenizers import Tokenizer

SHORT = "--data in_out_48_8 --requests 4 --warmup 0"


def measured(harness, log):
    return [body for body in harness.bodies(log) if body["max_tokens"] == 8]


def test_each_dialect_gets_the_same_prompts_and_lengths(harness, sim):
    urls = {
        "ids": sim("--log ids.log"),
        "text": sim("--log text.log --quirk no-ids --quirk no-done"),
        "chat": sim("--log chat.log --quirk chat-only --template-tokens 11"),
    }
    harness.run(SHORT, *(f"--url={name}={url}" for name, url in urls.items()))

    for cell in harness.cells:
        assert cell["valid"]
        assert cell["repeats"][0]["server"]["form"] == cell["label"]
        assert (cell["tokens"]["input"], cell["tokens"]["output"]) == (4 * 48, 4 * 8)
        assert "simulated" in harness.codes(cell, "warnings")
    tokenizer = Tokenizer.from_file(harness.tokenizer)
    as_text = [tokenizer.encode(body["prompt"]).ids for body in measured(harness, "text.log")]
    assert as_text == [body["prompt"] for body in measured(harness, "ids.log")]
    assert all(body["temperature"] == 0 and body["ignore_eos"] for body in measured(harness, "chat.log"))
    assert (harness.folder / "results/results.html").exists()


def test_an_engine_that_disobeys_the_length_is_invalid_and_one_that_declines_it_is_not_ranked(harness, sim):
    urls = {
        "honest": sim(),
        "disobeys": sim("--quirk disobeys-ignore-eos"),
        "rejects": sim("--quirk rejects-ignore-eos --eos-after 3"),
    }
    harness.run(SHORT, *(f"--url={name}={url}" for name, url in urls.items()), status=1)
    cells = {cell["label"]: cell for cell in harness.cells}
    assert cells["honest"]["valid"]
    assert "wrong_output_length" in harness.codes(cells["disobeys"])
    assert cells["rejects"]["valid"] and cells["rejects"]["tokens"]["output"] == 4 * 3
    assert {"ignore_eos_rejected", "unequal_work"} <= harness.codes(cells["rejects"], "warnings")
    assert not any(each["stands_out"] for each in harness.results["agreement"])


def test_ignore_eos_that_breaks_a_model_is_named_and_left_out(harness, sim):
    url = sim("--quirk fails-on-ignore-eos --eos-after 3")
    assert "--no-ignore-eos" in harness.run(f"--url {url} {SHORT}")
    assert "ignore_eos_rejected" in harness.codes(harness.cells[0], "warnings")
    assert harness.cells[0]["tokens"]["output"] == 4 * 3


def test_an_engine_with_other_answers_stands_out(harness, sim):
    urls = [sim("--reply 'Paris is the capital'"), sim("--reply 'Paris is the capital'"), sim("--reply 'zzz qqq'")]
    harness.run(SHORT, *(f"--url=e{index}={url}" for index, url in enumerate(urls)))
    assert {each["label"] for each in harness.results["agreement"] if each["stands_out"]} == {"e2"}


def test_a_server_with_another_tokenizer_gets_no_load(harness):
    letters = {"version": "1.0", "model": {"type": "BPE", "vocab": {chr(n): n for n in range(256)}, "merges": []}}
    (harness.folder / "letters.json").write_text(json.dumps(letters))
    command = harness.sim_command("--quirk no-ids --tokenizer letters.json")
    assert "another tokenizer" in harness.run(SHORT, "--command", command, status=1)
    assert not harness.cells


def test_data_that_cannot_work_gets_no_load_even_from_a_command(harness):
    (harness.folder / "empty.jsonl").write_text('{"prompt": ""}\n')
    harness.call("run", "--data", "empty.jsonl", "--command", harness.sim_command(), status=2)
    assert "context holds 50" in harness.run(SHORT, "--command", harness.sim_command("--context 50"), status=1)


def test_the_load_waits_until_a_healthy_server_really_generates(harness):
    harness.run(SHORT, "--command", harness.sim_command("--unready-s 1.5"))
    [cell] = harness.cells
    assert cell["requests"] == {"sent": 4, "succeeded": 4, "failed": 0, "throttled": 0, "unfinished": 0}
    assert cell["repeats"][0]["server"]["cold_start_s"] >= 1.5


def test_engines_take_turns_with_a_fresh_server_for_each_repeat(harness):
    engines = [{"label": name, "command": harness.sim_command()} for name in "ab"]
    suite = harness.suite(engines=engines, models="simulated", slo="ttft.p50<10s", price_per_hour=2)
    output = harness.run(f"{suite} {SHORT} --repeats 2")
    assert [line[0] for line in output.splitlines() if line.endswith("starting")] == list("abba")
    for cell in harness.cells:
        assert len({repeat["server"]["start_id"] for repeat in cell["repeats"]}) == 2
        assert not cell["intervals"]["ttft_ms.p50"]["single_start"]
        assert cell["metrics"]["slo_attainment"] == 1
        assert cell["metrics"]["cost_per_million_output_tokens"] > 0

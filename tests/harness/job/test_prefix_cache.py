"""Whole runs against the simulated engine: its prefix cache answers nothing that the workload does not share."""

import pytest
import requests

CACHING = "--prefix-cache --quirk no-ids --itl-ms 0.01 --ttft-ms 2 --log log"
PROMPTS = [f"{number} " + "what is this? " * (10 + number) for number in range(5)]
FILE = "--data p.txt:output=3"


@pytest.fixture(autouse=True)
def prompts_file(harness):
    (harness.folder / "p.txt").write_text("\n".join(PROMPTS))


def sent(harness):
    return [body["prompt"] for body in harness.bodies("log") if body["max_tokens"] == 3]


def cached_tokens(url):
    body = {"model": "m", "prompt": "mine " * 100, "max_tokens": 1}
    with requests.Session() as session:
        session.trust_env = False
        return session.post(f"{url}/v1/completions", json=body).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]


@pytest.mark.slow
def test_a_live_server_keeps_its_cache_and_sees_no_prompt_twice_even_with_one_seed(harness, sim):
    url = sim(CACHING)
    cached_tokens(url)
    flags = f"--url a={url} --url b={url} {FILE} --data in_out_48_3 --requests 7 --warmup 1 --repeats 2 --seed 1"
    for _ in range(2):
        harness.run(flags)
        assert [cell["tokens"]["cached"] for cell in harness.cells] == [0] * 4
    assert len(set(sent(harness))) == len(sent(harness)) == 2 * 4 * 2 * 8
    assert [cell["repeats"][0]["marked_requests"] for cell in harness.cells] == [7, 0, 7, 0]
    assert cached_tokens(url) >= 96


def test_runs_of_a_file_send_the_same_rows_in_the_same_repeats_whatever_their_seeds(harness, sim):
    url, selections = sim(CACHING), []
    for seed, repeats in ((1, 2), (2, 3)):
        harness.run(f"--url {url} {FILE} --requests 2 --warmup 0 --seed {seed} --repeats {repeats}")
        selections.append([repeat["selection"] for repeat in harness.cells[0]["repeats"]])
    rows = [prompt.partition("\n")[2] for prompt in sent(harness)]
    assert rows[:4] == rows[4:8] and len(set(rows[:4])) == 4
    assert selections[0] == selections[1][:2] and len(set(selections[1])) == 3


def test_prompts_go_unaltered_only_to_a_cache_that_is_known_to_be_empty(harness):
    loads = "--rate-type synchronous,throughput --requests 7 --warmup 0"
    harness.run(f"{FILE} {loads}", "--command", harness.sim_command(CACHING))
    assert sorted(sent(harness)[:5]) == PROMPTS
    assert [(cell["repeats"][0]["marked_requests"], cell["tokens"]["cached"]) for cell in harness.cells] == [
        (2, 0),
        (7, 0),
    ]


def test_a_server_is_flushed_when_that_is_asked_for(harness, sim):
    url, flags = sim(CACHING), f"{FILE} --requests 5 --warmup 0 --repeats 2 --set flush_cache=true"
    harness.run(f"--url {url} {flags}")
    assert sorted(sent(harness)) == sorted(PROMPTS * 2)
    assert harness.cells[0]["tokens"]["cached"] == 0
    assert "Leave flush_cache out" in harness.run(f"--url {sim('--quirk no-cache-reset')} {flags}", status=1)

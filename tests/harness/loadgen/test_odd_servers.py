"""Servers that are unusual or broken, through the probe and a load."""

import json
import time
from types import SimpleNamespace

import pytest
import requests
from msgspec import structs

from engines.adapters import sglang
from engines.server.reply_limit import bounded
from engines.spec import Dialect, EngineError
from harness.job.probe import collect_answers, find_route
from harness.loadgen.generate import send_one
from harness.loadgen.parent.outage import OutageWatch
from harness.loadgen.parent.token_estimates import most_tokens

HEAD = b"HTTP/1.1 200 OK\r\n\r\n"
TOKEN = b'data: {"choices": [{"text": " a"}]}\n\n'


@pytest.fixture
def probe(raw_server):
    def run(answer, dialect=None, api=None):
        def handle(connection, _):
            head, _, body = connection.recv(65536).partition(b"\r\n\r\n")
            reply = answer(head.split()[1].decode(), json.loads(body))
            connection.sendall(b"HTTP/1.1 %d No\r\n\r\n" % reply if isinstance(reply, int) else HEAD + reply)
            if reply == TOKEN * 200:
                connection.recv(1)  # until the client gives up

        options = {"bases": ("/v1", ""), "ignore_eos": True, "still_starting": lambda: False}
        target, kinds = structs.replace(raw_server(handle), api=api), ("chat",) if api else ("text", "chat")
        return find_route(target, dialect or Dialect(), kinds, None, **options)

    return run


def test_the_probe_finds_the_base_and_the_fields_that_a_server_takes(probe):
    def answer(path, body):
        if path != "/chat/completions":
            return 404
        return 400 if body.keys() & {"max_tokens", "temperature"} else TOKEN + b"data: [DONE]\n\n"

    route = probe(answer)
    assert (route.target.base, route.target.length_field, route.greedy) == ("", "max_completion_tokens", False)
    assert route.forces_length and "stream_options" in route.target.body


@pytest.mark.parametrize("withheld", [2, 1, 0])
def test_sglangs_responses_get_the_length_that_was_asked_and_are_not_called_forced(probe, withheld):
    def answer(path, body):
        tokens = body["max_output_tokens"] - withheld
        ending = {"type": "response.incomplete", "response": {"usage": {"output_tokens": tokens}}}
        events = [{"type": "response.output_text.delta", "delta": " a"}] * tokens + [ending]
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()

    route = probe(answer, sglang.ADAPTER.dialect, "responses")
    assert send_one(route.target, [{"role": "user", "content": "Hi"}], 8).output_tokens == 8
    assert not route.forces_length


def test_a_key_that_a_server_echoes_is_no_part_of_its_answers(probe, monkeypatch):
    monkeypatch.setenv("THE_KEY", "open-sesame-1234")
    route = probe(lambda path, body: TOKEN.replace(b" a", b"I got open-sesame-1234") + b"data: [DONE]\n\n")
    assert set(collect_answers(route)) == {"I got ***"}


def test_the_probe_names_the_urls_and_the_cause(probe):
    with pytest.raises(EngineError, match=r"\d/v1/completions gave http_404.*\d/chat/completions gave http_404"):
        probe(lambda path, body: 404)
    with pytest.raises(EngineError, match=r"do not end.*length limit of 2 tokens"):
        probe(lambda path, body: TOKEN * 200 if path == "/v1/completions" else 404)


@pytest.mark.parametrize(("piece", "pause", "seconds", "cause"), [(1 << 20, 0, 60, "32 MiB"), (1, 0.01, 0.1, "0.1 s")])
def test_an_endless_page_is_given_up(raw_server, piece, pause, seconds, cause):
    def handle(connection, _):
        connection.sendall(HEAD)
        try:
            while True:
                connection.sendall(b" " * piece)
                time.sleep(pause)
        except OSError:
            return

    with requests.Session() as session, pytest.raises(requests.RequestException, match=f"did not end within {cause}"):
        session.trust_env = False
        session.get(raw_server(handle).url, hooks=bounded(seconds))


def test_a_load_in_which_everything_fails_is_ended(sim, send):
    observed = send(sim("--fault http-500").target(), rate=20, duration_s=60)
    assert observed.all_failed.startswith("http_500") and not observed.stopped and observed.window[1] < 20


def test_refusals_beside_a_request_that_is_being_served_are_no_outage():
    def failed(rows):
        return [
            SimpleNamespace(retry_after_s=None, row=row, due=row, ended=row, error="http_429: full") for row in rows
        ]

    watch = OutageWatch()
    watch.note(SimpleNamespace(sent=[(row, row, row) for row in range(9)], results=failed(range(1, 9))))
    assert watch.error(9) is None
    watch.note(SimpleNamespace(sent=[], results=failed([0])))
    assert watch.error(9) == "http_429: full"


def test_records_hold_what_was_streamed(sim, send):
    observed = send(sim("--tokens-per-event 4 --reply the").target(), tokens=8, requests=1)
    columns = ("text_bytes", "text_words", "first_tokens", "model")
    assert [getattr(observed.records, name)[0] for name in columns] == [32, 8, 4, 0]
    assert observed.models == ["simulated"]


def test_a_loop_is_counted_by_its_repeats():
    assert most_tokens(b"!" * 40, lambda text: -(-len(text) // 8)) == 40
    assert most_tokens(b" the" * 5, None) == 5

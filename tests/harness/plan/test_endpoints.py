"""Each server's API, headers and body, and --sampling and models, from the flags to the plan."""

import json

import pytest

from engines.launchers import launcher_for
from engines.launchers.url import api_bases, base_url
from engines.redact import redact, redact_invocation, redact_settings
from engines.spec import EngineError
from harness.backends import backend_for
from harness.errors import InputError
from harness.plan.api_keys import check_keys_are_set
from harness.plan.grid import expand_engines
from harness.suite.flags import apply_flags, split
from harness.suite.spec import Suite
from harness.suite.validate import to_suite
from workloads.parse import parse_data

TWO = [{"label": "a", "url": "localhost:1"}, {"label": "b", "url": "localhost:2"}]


def engines(entries, *settings, file=None, **keys):
    base = to_suite(file, str) if file else Suite()
    suite = apply_flags(base, ({"engines": entries} if entries else {}) | keys, settings)
    return [engine for engine, _ in expand_engines(backend_for(suite, dry_run=True))]


@pytest.mark.parametrize(
    ("tail", "base", "bases", "api"),
    [
        ("", "", ("/v1", ""), None),
        ("/team/v10/v1/", "/team/v10", ("/v1",), None),
        ("/v1/chat/completions", "", ("/v1",), None),
        ("/v1/models", "", ("/v1",), None),
        ("/v1/messages", "", ("/v1",), "messages"),
        ("/v1beta/openai", "/v1beta/openai", ("/v1", ""), None),
        ("/openai/responses?api-version=preview", "/openai", ("",), "responses"),
        ("/openai/deployments/d/chat/completions?next=http://a@b/v1", "/openai/deployments/d", ("",), None),
    ],
)
def test_a_url_may_be_written_in_many_ways(tail, base, bases, api):
    [engine] = engines([{"url": f"localhost:8000{tail}"}])
    assert (base_url(engine), api_bases(engine), engine.api) == (f"http://localhost:8000{base}", bases, api)


def test_each_api_has_its_own_header_for_the_key():
    azure = {"label": "c", "url": "localhost:3/openai/deployments/d?api-version=2024-10-21"}
    keys = [f"{label}.api_key_env={label.upper()}" for label in "abc"]
    assert [each.headers for each in engines([*TWO, azure], *keys, "b.api=messages")] == [
        {"Authorization": "Bearer ${A}"},
        {"anthropic-version": "2023-06-01", "x-api-key": "${B}"},
        {"api-key": "${C}", "Authorization": "Bearer ${C}"},
    ]
    [own] = engines(TWO[:1], "api_key_env=A", "headers=authorization=Token ${A}")
    assert own.headers == {"authorization": "Token ${A}"}


def test_other_names_add_up_and_one_name_is_an_axis():
    grid = engines(TWO, "headers=X-A=1", "a.headers=X-B=2", "body=top_k=1", "b.body=n=1", "b.body=k=[1]", "b.body=k=2")
    assert [each.settings for each in grid] == [
        {"headers": {"X-A": "1", "X-B": "2"}, "body": {"top_k": 1}},
        {"headers": {"X-A": "1"}, "body": {"top_k": 1, "n": 1, "k": [1]}},
        {"headers": {"X-A": "1"}, "body": {"top_k": 1, "n": 1, "k": 2}},
    ]
    assert len({each.label for each in grid}) == 3
    file = {
        "engines": [TWO[0] | {"settings": {"headers": {"x-a": 1, "X-B": 2}}}, "vllm"],
        "settings": {"body": {"k": 1}},
    }
    assert [each.settings for each in engines(None, "headers=X-A=3", file=file)] == [
        {"headers": {"X-A": "3", "X-B": "2"}, "body": {"k": 1}},
        {"headers": {"X-A": "3"}, "body": {"k": 1}},
    ]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("headers=X-A: swordfish", "NAME=VALUE"),
        ("headers=X-A=sword\r\nfish: 1", "printable"),
        ("headers=Content-Length=1", "client's own"),
        ("headers=X-A=${swordfish", "unfinished"),
        ("body=user=swordfish", "KEY=JSON"),
        ("body=k=NaN", "KEY=JSON"),
        ("body=max_tokens=1", "--data decide"),
        ("body=top_p=1", "--sampling"),
        ("api=message", "'messages'"),
    ],
)
def test_a_wrong_setting_is_refused_without_its_value(setting, cause):
    with pytest.raises((InputError, EngineError), match=cause) as refusal:
        engines(TWO, setting, sampling="top_p=0.5")
    assert "sword" not in str(refusal.value)


def test_a_headers_variable_is_checked_and_kept_from_other_engines():
    url, started = engines([TWO[0], "vllm"], "a.headers=X-Key=${ODD}")
    assert (url.foreign_key_envs, started.foreign_key_envs, started.headers) == ((), ("ODD",), {})
    with pytest.raises(EngineError, match=r"X-Key.*not set"):
        check_keys_are_set([url], None)


def test_secrets_in_headers_bodies_and_queries_are_masked_and_names_are_not(monkeypatch):
    monkeypatch.setenv("ODD", "open-sesame")
    url = "localhost:1/v1?api-version=2024-10-21&code=sword%2Ffish"
    settings = ["headers=X-Key=Bearer ${ODD}", "headers=X-Team=hunter-two", 'body=user="marlin-9"', "body=top_k=5000"]
    [engine] = engines([{"url": url}], *settings)
    assert launcher_for(engine).preview() == "http://localhost:1?api-version=2024-10-21&code=***"
    assert redact("open-sesame hunter-two sword/fish marlin-9") == "*** *** *** ***"
    assert redact_settings(engine.settings) == {
        "headers": {"X-Key": "Bearer ${ODD}", "X-Team": "***"},
        "body": {"user": "***", "top_k": 5000},
    }
    line = redact_invocation(f"harness run --url '{url}' " + " ".join(f"--set '{each}'" for each in settings))
    assert all(part in line for part in ("X-Key=Bearer ${ODD}", "X-Team=***", 'user="***"', "top_k=5000", "code=***"))


def test_sampling_is_read_alike_from_a_flag_and_a_file():
    wanted = {"temperature": 0.7, "top_k": 5}
    for given in ("top_k=5, temperature=0.70", wanted, json.dumps(wanted)):
        assert list(to_suite({"sampling": given}, str).sampling.items()) == list(wanted.items())
    assert to_suite({"sampling": "temperature=0"}, str).sampling == {}
    for wrong in ("0.7", "temp=1", "top_p=2", "top_k=1.5", "temperature=nan", "seed=1,seed=2", 3):
        with pytest.raises(InputError):
            to_suite({"sampling": wrong}, str)


def test_data_is_not_split_within_its_models():
    given = "in_out_8_8:models=a,b:prefix=2,in_out_9_9:weight=1+in_out_7_7:weight=1:models=c,org/d,in_out_4_4"
    parsed = [parse_data(each) for each in split([given], "data")]
    assert [each.models for each in parsed] == [("a", "b"), ("c", "org/d"), ()]
    assert [parse_data(each.text).models for each in parsed] == [each.models for each in parsed]
    assert parse_data({"data": "in_out_8_8", "models": ["a", "b"]}).name == "in_out_8_8:models=a,b"

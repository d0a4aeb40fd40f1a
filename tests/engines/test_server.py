import json
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme

from engines import catalog
from engines.launchers import launcher_for
from engines.server.facts import details_since, server_facts
from engines.server.flush import flush_cache
from engines.server.health import wait_healthy
from engines.server.metrics import read_metrics
from engines.server.models import server_dialect
from engines.spec import EngineError

RECORDED = Path(__file__).with_name("recorded")  # what real engines answered, by route


def connect(engine):
    with launcher_for(engine).start(None) as running:
        return running


@pytest.fixture
def remote(engine):
    """Serves {path: body or (status, body)} and gives the running server, and the requests seen."""
    servers = []

    def start(routes, tls=None, **fields):
        seen = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                seen.append((self.command, self.path, self.headers.get("Authorization")))
                answer = routes.get(self.path, (404, ""))
                status, body = answer if isinstance(answer, tuple) else (200, answer)
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.send_header("Content-Length", str(len(body.encode())))
                self.end_headers()
                self.wfile.write(body.encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        servers.append(httpd := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            httpd.socket = tls.wrap_socket(httpd.socket, server_side=True)
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        asked = engine("url", model="", url=f"http{'s' * bool(tls)}://127.0.0.1:{httpd.server_port}/v1/", **fields)
        return connect(asked), seen

    yield start
    for httpd in servers:
        httpd.shutdown()
        httpd.server_close()


NOT_YET_RISEN = {"requests": 0, "output_tokens": 0}


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


@pytest.mark.parametrize(
    ("name", "version", "context", "metrics"),
    [
        ("vllm-0.30.0", "0.30.0", 2048, {"kv_usage": 0, "preemptions": 0, "prefix_hit_tokens": 256}),
        ("sglang-0.5.23", "0.5.23", 2040, {"kv_usage": 0, "preemptions": 0, "prefix_hit_tokens": 425} | NOT_YET_RISEN),
        ("llama.cpp-b9222", "b1-3c585b3", 2048, {}),
    ],
)
def test_a_known_engine_is_recognised_behind_a_url(remote, name, version, context, metrics):
    target, _ = remote(recorded(name))
    facts = server_facts(target)
    assert (facts.served_name, facts.version, facts.context) == ("smol", version, context)
    assert read_metrics(target) == {"running": 0, "waiting": 0, **metrics}


def test_a_server_that_tells_its_cache_capacity_is_believed(remote):
    def capacity(routes, **running):
        target, _ = remote(routes)
        vars(target).update(running)
        return server_facts(target).kv_cache_tokens

    page = "".join(f'vllm:cache_config_info{{engine="{n}",kv_cache_size_tokens="5000"}} 1.0\n' for n in (0, 1))
    assert capacity(recorded("vllm-0.30.0") | {"/metrics": page}) == 10000
    assert capacity(recorded("vllm-0.30.0") | {"/metrics": page.replace("5000", "None")}) is None
    assert capacity(recorded("sglang-0.5.23") | {"/server_info": '{"max_total_num_tokens": 70, "dp_size": 2}'}) == 140
    assert capacity({"/version": '{"settings": {"kv_cache_tokens": 4096}}'}) == 4096
    assert capacity(recorded("transformers-5.27.1")) is None
    assert capacity(recorded("llama.cpp-b9222")) is None  # its four slots may share one cache
    assert capacity(recorded("llama.cpp-b9222"), dialect=catalog.built_in()["llamacpp"].dialect) == 4 * 2048


def test_transformers_is_recognised_and_never_reset(remote):
    target, seen = remote(recorded("transformers-5.27.1"))
    assert "generation_config" in server_dialect(target).ignore_eos
    assert not flush_cache(target)
    assert {method for method, _, _ in seen} == {"GET"}


def test_a_flush_counts_only_if_the_server_confirms_it(remote, monkeypatch):
    monkeypatch.setattr("engines.server.flush._FLUSH_WAIT_S", 0)
    for answer, flushed in (('{"success": true}', True), ('{"success": false}', False), ((404, ""), False)):
        assert flush_cache(remote(recorded("vllm-0.30.0") | {"/reset_prefix_cache": answer})[0]) == flushed
    slots = {f"/slots/{slot}?action=erase": "{}" for slot in range(4)}
    target, seen = remote(recorded("llama.cpp-b9222") | slots)
    assert flush_cache(target)
    assert [path for method, path, _ in seen if method == "POST"] == list(slots)


def test_an_unknown_server_may_use_vllms_routes_and_names(remote):
    target, _ = remote({"/metrics": "fork:num_requests_running 2\n", "/reset_prefix_cache": '{"success": true}'})
    assert read_metrics(target) == {"running": 2}
    assert flush_cache(target)
    assert not flush_cache(remote({"/reset_prefix_cache": "<html>"})[0])


def test_workers_metrics_are_combined(remote):
    page = "".join(
        f'vllm:num_requests_running{{engine="{n}"}} {n}\nvllm:kv_cache_usage_perc{{engine="{n}"}} 0.{n}\n'
        for n in (2, 4)
    )
    assert read_metrics(remote({"/metrics": page})[0]) == pytest.approx({"running": 6, "kv_usage": 0.3})


@pytest.mark.parametrize("body", ["<html>", "[1]", '{"data": [3]}', '{"data": 3}', "vllm:num_requests_running{ x"])
def test_odd_answers_give_no_facts(remote, body):
    target, _ = remote(dict.fromkeys(("/v1/models", "/version", "/metrics"), body))
    wait_healthy(target, 5)
    assert server_facts(target).served_name == ""
    assert read_metrics(target) == {}


@pytest.mark.parametrize(("status", "message"), [(401, "--api-key-env"), (307, "redirects"), (503, "not ready")])
def test_an_unhealthy_url_is_explained(remote, status, message):
    target, seen = remote({"/v1/models": (status, "")})
    with pytest.raises(EngineError, match=message):
        wait_healthy(target, 0)
    assert seen == [("GET", "/v1/models", None)]


def test_a_url_where_nothing_listens_fails_at_once(engine):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        asked = engine("url", url=f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(EngineError, match="Connection refused"):
            wait_healthy(connect(asked), 3600)


def test_the_key_is_sent_and_no_proxy_is_used(remote, monkeypatch):
    proxy, through_proxy = remote({})
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("THE_KEY", "open-sesame\n")
    target, seen = remote({"/v1/models": "{}"}, headers={"Authorization": "Bearer ${THE_KEY}"})
    wait_healthy(target, 5)
    assert (seen, through_proxy) == ([("GET", "/v1/models", "Bearer open-sesame")], [])


def test_a_key_that_the_server_repeats_is_no_fact(remote, monkeypatch):
    monkeypatch.setenv("THE_KEY", "open-sesame-1234")
    target, _ = remote({"/version": '{"version": "1 open-sesame-1234", "note": "open-sesame-1234"}'})
    facts = server_facts(target)
    assert facts.version.startswith("1 ") and "sesame" not in repr(facts)


def test_certificates_are_verified(remote, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    target, _ = remote({"/v1/models": "{}"}, tls)
    with pytest.raises(EngineError, match="SSL_CERT_FILE"):
        wait_healthy(target, 5)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    wait_healthy(target, 5)


def test_shares_are_those_of_the_time_between_two_readings():
    def reading(*counts):
        return {"gil": True, "devices": [{"requests": n, "input_tokens": 9 * n, "output_tokens": n} for n in counts]}

    details = details_since(reading(10, 0), reading(11, 3))
    assert [(d["requests"], d["request_share"], d["token_share"]) for d in details["devices"]] == [
        (1, 0.25, 0.25),
        (3, 0.75, 0.75),
    ]
    assert details_since({}, {"gil": True}) == {"gil": True}

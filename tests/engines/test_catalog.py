import re
import sys
import tomllib
from pathlib import Path

import pytest

from engines import catalog
from engines.launchers import launcher_for
from engines.server.health import wait_healthy
from engines.spec import EngineError


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("eager", "Off", False),
        ("max_running", "12", 12),
        ("memory_fraction", "0.5", 0.5),
        ("megakernel", "on", "on"),
        ("args", "--a 'b c'", ["--a", "b c"]),
        ("args", '["--a", 1]', ["--a", "1"]),
        ("env", 'A={"b": 1}', {"A": '{"b": 1}'}),
        ("env", "A=1 B='x y'", {"A": "1", "B": "x y"}),
    ],
)
def test_a_setting_is_read_as_its_type(key, text, value):
    assert catalog.parse_setting(key, text) == value


@pytest.mark.parametrize(
    ("name", "settings", "fields", "message"),
    [
        ("vlm", {}, {}, "The engines are"),
        ("vllm", {"max_runing": 1}, {}, "Did you mean max_running"),
        ("vllm", {"max_running": 0}, {}, "at least 1"),
        ("vllm", {"max_running": True}, {}, "at least 1"),
        ("vllm", {"max_running": None}, {}, "at least 1"),
        ("vllm", {"memory_fraction": float("nan")}, {}, "at most 1"),
        ("vllm", {"dtype": "fp16"}, {}, "one of auto"),
        ("vllm", {"args": "'open"}, {}, "shell quoting"),
        ("vllm", {"env": "NAME"}, {}, "A=1"),
        ("vllm", {"speculative": "eagle"}, {}, "TOKENS:MODEL"),
        ("vllm", {"policy": "spf"}, {}, "llmeng.policy"),
        ("vllm", {"venv": "/no/such/folder"}, {}, "not a folder"),
        ("vllm", {"max_context": 100}, {"context": 101}, "Raise max_context"),
        ("vllm", {}, {"model": "--help"}, "read as a flag"),
        ("vllm", {"env": "CUDA_VISIBLE_DEVICES=0,1"}, {}, "--gpus"),
        ("vllm", {"args": "-tp 4"}, {}, "vllm.tensor_parallel="),
        ("vllm", {"args": "--data_parallel_size=2"}, {}, "vllm.data_parallel="),
        ("vllm", {"args": "-pp 2"}, {}, "vllm.pipeline_parallel="),
        ("vllm", {"args": "--load-format dummy"}, {}, "vllm.dummy_weights="),
        ("vllm", {"args": "--load-format auto", "dummy_weights": True}, {}, "vllm.dummy_weights="),
        ("vllm", {"args": "--no-enable-prefix-caching"}, {}, "vllm.prefix_cache="),
        ("vllm", {"args": "--api-key=swordfish --model other"}, {}, "Name the model"),
        ("sglang", {"args": "--tp 2"}, {}, "sglang.tensor_parallel="),
        ("sglang", {"args": "--chunked-prefill-size -1"}, {}, "sglang.chunked_prefill="),
        ("trtllm", {"args": "--extra_llm_api_options mine.yaml"}, {}, "--command"),
        ("llmeng", {"args": "--dummy-weights"}, {}, "llmeng.dummy_weights="),
        ("vllm-threaded", {"args": "--gpus 4"}, {}, "vllm-threaded.gpus="),
        ("vllm-threaded", {"eager": False}, {}, "cannot honour eager=false"),
        ("llamacpp", {}, {}, "llamacpp.gguf=FILE"),
        ("llamacpp", {}, {"on": "docker"}, "llamacpp.gguf=FILE"),
        ("llmeng", {"data_parallel": 2}, {}, "cannot honour data_parallel=2"),
        ("llmeng", {"speculative": "mtp"}, {}, "cannot honour speculative=mtp"),
        ("command", {}, {"command": "serve --port 80"}, "{port}"),
        ("command", {}, {"command": "serve '{port}"}, "cannot be split"),
        ("command", {}, {"command": "cd x && serve {port}"}, "without a shell"),
        ("command", {"dtype": "auto"}, {"command": "serve {port}"}, "cannot honour"),
        ("url", {"eager": True}, {"url": "http://localhost:1"}, "already running"),
        ("url", {}, {"url": "ftp://localhost"}, "not a server's URL"),
        ("url", {}, {"url": "http://localhost:99999"}, "not a server's URL"),
        ("url", {}, {"url": "http://me:swordfish@localhost"}, "--api-key-env"),
        ("url", {}, {"url": "http://localhost/?key=swordfish#part"}, "before #"),
    ],
)
def test_bad_input_names_its_cause(engine, name, settings, fields, message):
    with pytest.raises(EngineError, match=re.escape(message)) as caught:
        launcher_for(engine(name, settings, **fields)).check()
    assert "swordfish" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("vllm", "--nnodes 2 --node-rank 1 --master-addr 192.0.2.1 --headless"),
        ("vllm", "--load-format safetensors --kv-cache-dtype fp8"),
        ("sglang", "--nnodes 2 --node-rank 1 --dist-init-addr 192.0.2.1:19500 --chunked-prefill-size 512"),
        ("command", "-tp 4"),
    ],
)
def test_args_that_contradict_no_record_are_passed_on(engine, name, args):
    assert launcher_for(engine(name, {"args": args}, command="serve {port}")).preview().endswith(args)


def test_a_local_process_refuses_an_image(engine):
    asked = engine("llmeng", {"image": "mine:1"})
    launcher_for(asked).check()  # it may be bound for Modal
    assert "--on docker" in launcher_for(asked).availability().remedy


def test_a_commands_program_is_looked_for_where_it_will_run(engine, environment, tmp_path):
    def reason(command, **settings):
        return launcher_for(engine("command", settings, command=f"{command} {{port}}")).availability().reason

    venv = environment(tmp_path / "e", "my-server")
    assert reason("A=1 my-server") == "its program my-server is not on the PATH"
    assert "not an executable file" in reason(venv)
    assert reason("A=1 my-server", venv=str(venv)) is None
    assert reason(f"PATH={venv}/bin my-server") is None
    assert reason("my-server", env=f"PATH={venv}/bin") is None
    assert reason(f"{venv}/bin/my-server") is None


def test_an_absent_engine_comes_with_its_remedy(engine, nothing_installed):
    assert "harness engines install lmdeploy" in launcher_for(engine("lmdeploy", device="cuda")).availability().remedy
    assert "GPU" in launcher_for(engine("lmdeploy")).availability().reason
    assert "CPU build" in launcher_for(engine("vllm", {"venv": str(nothing_installed)})).availability().remedy
    assert "llmeng extra" in launcher_for(engine("llmeng", {"venv": str(nothing_installed)})).availability().remedy


def test_an_engine_is_found_on_the_path_in_the_install_folder_or_in_a_venv(
    engine, environment, nothing_installed, tmp_path, monkeypatch
):
    def version(settings=None):
        return launcher_for(engine("lmdeploy", settings, device="cuda")).availability().version

    monkeypatch.setenv("PATH", str(environment(tmp_path / "a", "lmdeploy", lmdeploy="0.1") / "bin"))
    assert version() == "0.1"
    installed = environment(nothing_installed / "lmdeploy", "lmdeploy", lmdeploy="0.2")
    assert version() == "0.2"
    assert version({"venv": str(environment(tmp_path / "b c", "lmdeploy", lmdeploy="0.3"))}) == "0.3"
    assert version({"venv": str(tmp_path)}) is None
    (installed / ".installing").touch()
    assert version() == "0.1"


def test_an_installed_engine_that_cannot_run_says_why(engine, environment, tmp_path):
    venv = {"venv": str(environment(tmp_path / "e", "vllm", "transformers", vllm="0.26.0", transformers="5.0"))}
    assert launcher_for(engine("vllm", venv, device="cuda")).availability().reason is None
    assert "no CPU kernels" in launcher_for(engine("vllm", venv)).availability().reason
    assert "lacks torch, accelerate" in launcher_for(engine("transformers", venv)).availability().reason


def test_the_documented_plug_in_runs(engine, tmp_path, monkeypatch, caplog, request):
    docs = (Path(__file__).parents[2] / "docs" / "engines.md").read_text()
    code, metadata = (re.search(f"```{kind}\n(.*?)```", docs, re.DOTALL)[1] for kind in ("python", "toml"))
    assert len((code + metadata).splitlines()) < 30
    [(name, target)] = tomllib.loads(metadata)["project"]["entry-points"]["harness.engines"].items()
    (tmp_path / f"{target.split(':')[0]}.py").write_text(code)
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[harness.engines]\n{name} = {target}\nbroken = no_such_module:X\n")
    (tmp_path / name).write_text(f"#!/bin/sh\nexec '{sys.executable}' -P -m engines.sim $(echo $@ | sed s/step/itl/)\n")
    (tmp_path / name).chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    catalog.adapters.cache_clear()
    request.addfinalizer(catalog.adapters.cache_clear)

    asked = engine(name, {"venv": str(tmp_path), "max_running": 3})
    with launcher_for(asked).start(tmp_path / "log") as running:
        wait_healthy(running, 60)
        assert running.effective == {"max_running": 3, "step_ms": 10}
    assert "no_such_module" in caplog.text
    with pytest.raises(EngineError, match="cannot honour eager"):
        launcher_for(engine(name, {"eager": True})).check()

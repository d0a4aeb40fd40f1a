import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import msgspec
import pandas as pd
import pytest

from harness import run_suite
from harness.backends import backend_for
from harness.errors import InputError
from harness.job import trial
from harness.plan.grid import expand_engines
from harness.plan.remask_stored import masked, masking
from harness.plan.secret_digest import hidden_digest
from harness.suite.flags import apply_flags
from harness.suite.spec import Suite
from reports.errors import ReportError
from reports.export.formats import FORMATS, export
from reports.loading import load_results
from reports.publish import report
from reports.store import run_folder
from reports.store.records import Trial
from reports.store.trial_file import read_trial
from reports.with_records import carry_records

ROOT = Path(__file__).parents[3]
LOAD = "--data in_out_16_2 --requests 2 --warmup 0"


def engines(entries, *settings, **keys):
    suite = apply_flags(Suite(), {"engines": entries, **keys}, settings)
    return [engine for engine, _ in expand_engines(backend_for(suite, dry_run=True))]


def everything_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    texts = (zipfile.ZipFile(f).read("trial.json") if f.suffix == ".npz" else f.read_bytes() for f in files)
    return b"".join(texts).decode(errors="replace") + str(files)


@pytest.mark.slow
def test_no_file_or_output_holds_a_secret_and_resume_notices_a_change(harness):
    (harness.folder / "echo.sh").write_text(f'echo "$@" "$ODD"\nexec {harness.sim_command().replace("{port}", "$1")}')
    words = ["--command", "sh echo.sh {port} --db postgres://u:sword/fish@host --odd 48151623"]
    words += ["--set", "env=ODD=swordplay", "--set"]
    output = harness.run(LOAD, *words, "env=ODD=swordsman") + harness.run(LOAD, *words, "env=ODD=swordsman", "--resume")
    assert [cell["label"] for cell in harness.cells] == ["command env=ODD=*** #1", "command env=ODD=*** #2"]
    refusal = harness.run(LOAD, *words, "env=ODD=swordsmen", "--resume", status=2)
    assert "#2 has a masked value that changed" in refusal
    everything = output + refusal + everything_in(harness.folder / "results")
    assert "--db *** --odd *** ***" in everything
    assert "sword" not in everything and "48151623" not in everything


def test_a_secret_that_a_server_quotes_in_an_error_is_not_stored(harness, monkeypatch):
    generate = trial.generate

    def quoting(*arguments, **keywords):
        observed = generate(*arguments, **keywords)
        observed.errors.append("server_error: cannot reach swordfish")
        return observed

    monkeypatch.setattr(trial, "generate", quoting)
    engine = {"command": harness.sim_command(), "settings": {"env": {"ODD": "swordfish"}}}
    keys = {"tokenizer": harness.tokenizer, "data": "in_out_16_2", "requests": 1, "warmup": 0, "repeats": 1}
    run_suite({"engines": [engine], **keys}, out=harness.folder)
    stored = everything_in(harness.folder)
    assert "cannot reach ***" in stored and "swordfish" not in stored


def test_a_digest_is_of_no_use_without_the_users_key(monkeypatch, tmp_path):
    [engine] = engines(["vllm"], "env=ODD=swordfish")
    digest = hidden_digest(engine, 1)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert digest != hidden_digest(engine, 1) != hidden_digest(engine, 2)
    assert [path.stat().st_mode & 0o77 for path in tmp_path.glob("*/*")] == [0]


def test_a_grid_over_a_count_of_tokens_names_its_values():
    grid = engines(["vllm"], "env=MAX_TOKEN_NUM=4096", "env=MAX_TOKEN_NUM=8192")
    assert [each.label for each in grid] == ["vllm env=MAX_TOKEN_NUM=4096", "vllm env=MAX_TOKEN_NUM=8192"]


def test_what_version_1_let_through_reaches_no_new_file(tmp_path):
    results = json.loads((ROOT / "tests/reports/stored/v1/results.json").read_text())
    cell, label = results["cells"][0], results["cells"][0]["label"]
    entry = next(each for each in results["run"]["suite"]["engines"] if each["label"] == label)
    for each in (cell, entry):
        each |= {"label": f"{label} env=DB_PWD=swordfish", "settings": {"env": {"DB_PWD": "swordfish"}}}
    results["run"]["command"] += " --set env=DB_PWD=swordfish --command 'serve {port} --hfToken swordplay'"
    cell["engine"] = "command"
    cell["reproduce"] += ' --set \'env={"DB_PWD": "swordfish"}\''
    cell["repeats"][0]["server"] |= {"command": "DB_PWD=swordfish serve", "effective_settings": {"odd": "swordsman"}}
    results["failures"] = [{"label": cell["label"], "model": "m", "repeat": 0, "message": "m", "log_tail": "swordplay"}]
    (old := tmp_path / "old.json").write_text(json.dumps(results))
    shown = report([old], tmp_path / "new", masked)
    for format in set(FORMATS) - {"trace", "requests"}:
        export(old, format, tmp_path / "new", masking)
    assert "sword" not in everything_in(tmp_path / "new") and (tmp_path / "new/results.html").exists()
    assert [each.id for each in shown.cells][1:] == [each["id"] for each in results["cells"]][1:]
    assert shown.cells[0].label == f"{label} env=DB_PWD=***"


def test_records_of_version_1_are_carried_and_exported_without_what_they_let_through(tmp_path):
    old = Path(shutil.copytree(ROOT / "tests/reports/stored/v1/scored", tmp_path / "old"))
    secrets = {"llmeng kv_cache=auto": "swordfish", "llmeng kv_cache=int4": "swordplay"}

    def leak(part):
        secret = secrets[part["label"]]
        return {"label": f"e env=DB={secret}", "settings": {"env": {"DB": secret}}}, secret

    def leaky_server(server, secret):
        return server | {"command": f"DB={secret} serve", "details": {"echo": secret}}

    for path in [*old.glob("runs/*/run.json"), *old.glob("runs/*/eval.json"), *old.glob("runs/*/scores/*.json")]:
        stored = json.loads(path.read_text())
        if "suite" in stored:
            stored["command"] += " --set env=DB=swordfish --set env=DB=swordplay"
            stored["suite"]["engines"] = [each | leak(each)[0] for each in stored["suite"]["engines"]]
        else:
            named, secret = leak(stored)
            stored |= named | {"server": leaky_server(stored["server"], secret)}
        path.write_text(json.dumps(stored))
    folder = run_folder.latest_run(old)
    (folder / "engine.log").write_text("swordfish")
    for path in run_folder.trial_paths(folder):
        header, records = read_trial(path)
        header = msgspec.to_builtins(header)
        named, secret = leak(header["cell"])
        header |= {"cell": header["cell"] | named, "server": leaky_server(header["server"], secret)}
        header["errors"] = [f"cannot reach {secret}"]
        path.unlink()
        run_folder.write_trial(folder, msgspec.convert(header, Trial), replace(records, error=records.error * 0))

    new = tmp_path / "new"
    shown = report(carry_records([old], new, masking), new, masked)
    assert len(export(old, "trace", new, masking)) == 2
    [table] = export(old, "requests", tmp_path, masking)
    assert "cannot reach ***" in (text := pd.read_parquet(table).to_csv())
    assert "sword" in everything_in(old) and "sword" not in everything_in(new) + text
    plain = masked(load_results(old))
    assert [(c.id, c.label, c.metrics) for c in shown.cells] == [(c.id, c.label, c.metrics) for c in plain.cells]
    assert [(s.label, s.speed) for s in shown.scores] == [(s.label, s.speed) for s in plain.scores]
    assert shown.complete and len({score.speed.cell for score in shown.scores}) == 2
    with pytest.raises(ReportError, match="Give a new folder"):
        carry_records([old], old, masking)


@pytest.mark.parametrize("folder", sorted((ROOT / "results/reference").iterdir()), ids=lambda folder: folder.name)
def test_published_cells_keep_their_ids_and_commands(folder):
    before, after = load_results(folder), masked(load_results(folder))
    assert [(each.id, each.reproduce) for each in before.cells] == [(each.id, each.reproduce) for each in after.cells]


URLS = [{"label": "a", "url": "http://127.0.0.1:1"}, {"label": "b", "url": "http://127.0.0.1:2"}]


@pytest.mark.parametrize(("settings", "keys"), [([], {"api_key_env": "K"}), (["api_key_env=K"], {})])
def test_one_key_for_two_hosts_is_refused_with_the_remedy(settings, keys):
    with pytest.raises(InputError, match=r"--set a\.api_key_env=NAME --set b\.api_key_env=NAME"):
        engines(URLS, *settings, **keys)


def test_each_server_gets_its_own_key_and_no_other():
    own = engines(URLS, "a.api_key_env=A", "b.api_key_env=B")
    assert [(each.api_key_env, each.settings) for each in own] == [("A", {}), ("B", {})]
    mixed = engines([URLS[0], {"url": "127.0.0.1:1/v1"}, {"command": "serve {port}"}, "vllm"], api_key_env="K")
    assert [(each.api_key_env, each.foreign_key_envs) for each in mixed] == [("K", ())] * 2 + [(None, ("K",))] * 2
    assert [each.api_key_env for each in engines(["vllm", "llmeng"], api_key_env="K")] == ["K", "K"]


def test_a_command_does_not_inherit_the_key_of_a_url(harness, sim):
    key = {"THE_KEY": "swordfish"}
    (harness.folder / "spy.sh").write_text(f"env > seen\nexec {harness.sim_command().replace('{port}', '$1')}")
    url = sim("--api-key-env THE_KEY", env=key)
    harness.run(f"{LOAD} --url a={url} --set a.api_key_env=THE_KEY", "--command", "sh spy.sh {port}", env=key)
    assert "swordfish" not in (harness.folder / "seen").read_text()
    assert ["THE_KEY" in cell["reproduce"] for cell in harness.cells] == [True, False]

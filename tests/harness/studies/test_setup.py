"""What a tuning plans, from dry runs in this process."""

from pathlib import Path

import pytest
from msgspec import structs

from engines import catalog
from engines.spec import Adapter, Conditions, Engine, Launch
from harness.errors import InputError
from harness.job.pace import Pace, has_fallen_behind
from harness.plan.planner import make_plan
from harness.studies.tune.setup import objective_of, set_up
from harness.studies.tune.space import _usable, parse_space
from harness.studies.tune.tuned_suite import write_tuned_suite
from harness.suite.file import read_suite
from harness.suite.validate import to_suite
from reports.errors import ReportError
from workloads.request import Load

BATCH = {"data": "in_out_1024_128", "rate_type": "throughput", "requests": 256}


def suite(**keys):
    return to_suite({"models": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpus": [0]} | keys, str)


def planned(*space, **keys):
    return set_up(suite(space=parse_space(space), **keys), "harness tune", dry_run=True)


def axes(space):
    return {axis.key: axis.values for axis in space.axes}


@pytest.mark.parametrize(
    ("keys", "objective"),
    [
        ({}, "e2e_ms.p50"),
        ({"rate": 2}, "e2e_ms.p50"),
        ({"rate_type": ["synchronous", "throughput"]}, "output_tokens_per_s"),
        ({"slo": "ttft.p99<1s"}, "goodput_per_s"),
        ({"slo": "ttft.p99<1s", "rate_type": "capacity"}, "capacity"),
    ],
)
def test_the_default_objective(keys, objective):
    assert objective_of(suite(**keys)) == objective


@pytest.mark.parametrize(
    ("space", "keys", "message"),
    [
        ([], {"engines": {"url": "localhost:1"}}, "A URL cannot be tuned"),
        ([], {"engines": {"command": "serve {port}"}}, "nothing to tune"),
        (["size=1,2"], {"engines": {"command": "serve {port}"}}, r"Put \{size\} in the command"),
        (["size=1,2"], {"engines": {"command": "serve {port} {sizes}"}}, "Did you mean 'sizes'"),
        (["port=1,2"], {"engines": {"command": "serve {port}"}}, "chooses the port"),
        (["max_runing=1,2"], {"engines": "vllm"}, "Did you mean 'max_running'"),
        (["sglang.eager=true"], {"engines": "vllm"}, "not in this run"),
        (["max_running=8"], {"engines": "vllm", "settings": {"max_running": 4}}, "fixes"),
        (["max_running"], {"engines": "vllm"}, "needs a setting and its values"),
        ([], {"objective": "goodput_per_s"}, "needs --slo"),
        ([], {"objective": "ttft.p99"}, "Did you mean 'ttft_ms.p99'"),
        ([], {"restart": "never"}, "fresh servers"),
    ],
)
def test_bad_input_is_refused_before_any_start(space, keys, message):
    with pytest.raises(InputError, match=message):
        planned(*space, **keys)


def test_a_fixed_key_is_no_axis_and_a_space_replaces_one():
    vllm = {"engine": "vllm", "settings": {"max_running": 64, "args": "--api-server-count 2"}}
    first, second = planned(
        "stream_interval=2,8", "sglang.max_running=32,256", engines=[vllm, "sglang"], **BATCH
    ).spaces
    assert not axes(first).keys() & {"max_running", "api_server_count"}
    assert axes(first)["stream_interval"] == axes(second)["stream_interval"] == (2, 8)
    assert axes(second)["max_running"] == (32,)  # 256 is what it gets anyway


def test_bunching_is_advised_for_throughput_unless_the_slo_limits_itl():
    def advice(**keys):
        [space] = planned(engines="vllm", **BATCH | keys).spaces
        return space.values(space.grid.advice)

    assert advice().items() >= {"max_batch_tokens": 16384, "stream_interval": 16}.items()
    assert "stream_interval" not in advice(slo="itl.p99<50ms")


@pytest.mark.parametrize("name", ["llmeng", "vllm", "sglang", "lmdeploy", "llamacpp"])
@pytest.mark.parametrize("peak", [1, 16, 512])
def test_every_declared_value_changes_the_command_and_leaves_the_output_alone(name, peak):
    adapter = catalog.adapters()[name]
    for device in adapter.devices:
        engine = Engine(name=name, label=name, model="a/b-GGUF", device=device, peak=peak, context=1152)
        for axis in adapter.axes(engine, Conditions(version=adapter.version, goal="throughput")):
            assert axis.key not in ("dtype", "quantization", "kv_cache", "speculative", "prefix_cache")
            assert axis.advised in (None, *axis.values)
            assert _usable(engine, axis) == (axis, [])


def test_a_plug_in_declares_axes_as_documented_or_gets_the_common_ones(monkeypatch):
    example = {}
    exec((Path(__file__).parents[3] / "docs/tuning.md").read_text().split("```python")[1].split("```")[0], example)

    def launch(engine, site):
        slots = engine.settings.get("max_running", 64)
        return Launch(commands=(("serve", str(slots)),), served_name="m", effective={"max_running": slots})

    def space_with(declared):
        adapter = catalog._with_common_rules(Adapter(name="mine", version="1", launch=launch, axes=declared))
        monkeypatch.setitem(catalog.adapters(), "mine", adapter)
        return planned(engines="mine", **BATCH, slo="ttft.p99<1s").spaces[0]

    space = space_with(example["axes"])
    assert (space.grid.ranks, space.values(space.grid.advice)) == (((1, 0, 2, 3),), {"max_running": 256})
    assert axes(space_with(None)) == {"max_running": (128,)}


def test_a_placeholder_takes_one_word_and_its_first_value_is_the_default():
    setup = planned(
        "size=8,4,16", "fast=,--fast", "name=a b;c", engines={"command": "s {port} -n={size} {fast} {name}"}
    )
    [space] = setup.spaces
    assert space.grid.ranks == ((1, 0, 2), (None, None), (None,))
    assert space.entry((0, 0, 0), "s", setup.asked).command == "s {port} -n=8 'a b;c'"
    assert space.entry((2, 1, 0), "s", setup.asked).command == "s {port} -n=16 --fast 'a b;c'"


def test_a_placeholder_shows_plain_values_but_none_that_may_be_secret():
    command = "s {port} --speed {speed} --knob {knob} --api-key {k} --other {x}"
    setup = planned("speed=slow,fast", "knob=4096", "k=hunter", "x=a1b2c3d4e5", engines={"command": command})
    [space] = setup.spaces
    assert space.attempt((1, 0, 0, 0)).settings == {"speed": "fast", "knob": 4096, "k": "***", "x": "***"}
    shown = space.shown_entry((1, 0, 0, 0), "s", setup.asked).command
    assert shown == "s {port} --speed fast --knob 4096 --api-key '***' --other '***'"
    assert "hunter" not in repr(setup.terms)


def test_tuned_yaml_holds_no_secret_finds_its_data_and_keeps_an_edited_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("Hello\n")
    engine = {"engine": "vllm", "settings": {"env": {"HF_TOKEN": "hf_s3cr3t"}}}
    setup = planned(engines=engine, loads=[{"data": "prompts.txt", "rate": 2}], slo="itl.p99<50ms", on="docker")
    [space] = setup.spaces
    asked = setup.suite([space.shown_entry(space.grid.advice, "vllm", setup.asked)])
    for _ in range(2):
        path = write_tuned_suite(tmp_path / "out", asked, [])
    assert "s3cr3t" not in path.read_text() and len(list(path.parent.iterdir())) == 1

    monkeypatch.chdir("/")
    again = read_suite(str(path))
    assert again.loads[0].data[0].files == [str(tmp_path / "prompts.txt")]
    assert structs.replace(again, name=None, engines=[], loads=[]) == structs.replace(asked, engines=[], loads=[])
    path.write_text(edited := path.read_text().replace("***", "hf_s3cr3t"))
    write_tuned_suite(tmp_path / "out", asked, [])
    assert [each.read_text() for each in path.parent.glob("tuned.*.yaml")] == [edited]


@pytest.mark.parametrize(("slowdown", "ends"), [(1, False), (1.9, False), (3, True)])
@pytest.mark.parametrize("at_once", [1, 64])
def test_only_a_trial_under_half_the_leaders_speed_is_ended(slowdown, ends, at_once):
    load, pace = Load(rate_type="throughput", concurrency=at_once, requests=64), Pace(at_once / 4, 4)
    times = [tenth / 10 for tenth in range(int(10 * 4 * slowdown * 64 / at_once))]
    assert any(has_fallen_behind(pace, load, int(now / (4 * slowdown)) * at_once, now) for now in times) == ends


def test_a_baseline_is_checked_before_a_start_and_is_no_part_of_what_is_measured():
    run = make_plan(suite(engines=["vllm", "sglang"], baseline="sglang"), "harness run", dry_run=True).run
    assert (run.baseline, run.suite.later) == ("sglang", {})
    with pytest.raises(ReportError, match=r"Choose from 'vllm'\.$"):
        make_plan(suite(engines="vllm", baseline="vllm-tuned"), "harness run", dry_run=True)
    with pytest.raises(ReportError, match="Choose from 'vllm', 'vllm-tuned'"):
        planned(engines="vllm", baseline="sglang")


def test_a_command_keeps_its_port_unquoted_and_names_what_no_axis_fills():
    setup = planned("a=1,x y", engines={"command": "serve --port={port} {a} {b} '${C}' '{\"d\": 1}'"})
    [space] = setup.spaces
    assert space.unfilled == ["b"]
    assert space.entry((1,), "l", setup.asked).command.startswith("serve --port={port} 'x y' '{b}' ")

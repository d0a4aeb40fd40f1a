"""What the in-tree engine would refuse is refused before anything starts."""

import json
from pathlib import Path

import pytest

from engines import catalog
from engines.deployment import local_site
from harness.backends import backend_for
from harness.errors import InputError
from harness.plan.candidates import choose_engines
from harness.suite.spec import Entry, Suite

DENSE = {
    "model_type": "qwen3",
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
}
DELTA = {f"linear_{key}": 4 for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
MODELS = {
    "dense": {},
    "wider": {"vocab_size": 400},
    "narrow": {"head_dim": 16},
    "gpt": {"model_type": "gpt2"},
    "hybrid": {"model_type": "qwen3_5_text", "full_attention_interval": 2, "linear_conv_kernel_dim": 4, **DELTA},
}


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, changes in MODELS.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(DENSE | changes))


def choose(model, settings):
    engines = [Entry(engine="llmeng")]
    suite = Suite(engines=engines, models=[str(Path(model).absolute())], settings=settings, gpus=[])
    return choose_engines(backend_for(suite, dry_run=True))


@pytest.mark.parametrize(
    ("model", "settings", "complaint"),
    [
        ("gpt", {}, "model type 'gpt2' is not supported. Use one of"),
        ("dense", {"kv_cache": "int4", "speculative": "ngram"}, "not supported together"),
        ("dense", {"quantization": "awq"}, "dense is not an AWQ checkpoint"),
        ("dense", {"tensor_parallel": 3}, "Use 1 or 2 or 4"),
        ("dense", {"speculative": "draft:3:wider"}, "vocabulary of 400"),
        ("dense", {"speculative": "draft:3:./absent"}, "absent is not a folder"),
        ("narrow", {"kv_cache": "int4"}, "needs a head size"),
        ("dense", {"max_context": 512}, "limit of 256"),
        ("hybrid", {"speculative": "ngram"}, "not supported together"),
        ("dense", {"args": ["--no-such-flag"]}, "--no-such-flag"),
    ],
)
def test_a_refusal_is_bad_input(model, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        choose(model, settings)


def test_a_draft_in_a_folder_is_named_so_that_a_container_finds_it(tmp_path):
    [candidate], _ = choose("dense", {"speculative": "draft:2:./dense", "prefix_cache": True})
    adapter = catalog.adapter_for(candidate.engine)
    launch = adapter.launch(candidate.engine, local_site(candidate.engine, adapter, None))
    assert launch.reads == (str(tmp_path / "dense"),) and f"draft:2:{tmp_path}/dense" in launch.commands[0]

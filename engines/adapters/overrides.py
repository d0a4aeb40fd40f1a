"""Refuses `args` and `env` that would make an engine differ from what its results record."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from engines.settings import GPU_FACTORS, PASSED
from engines.spec import Engine, Refusal

# Each setting's flags in the known engines, besides its own name. Those of a switch also come with --no-.
_FLAGS = {
    "tensor_parallel": "-tp --tp --tp-size --tensor-parallel-size",
    "data_parallel": "-dp --dp --dp-size --data-parallel-size --engines",
    "pipeline_parallel": "-pp --pp --pp-size --pipeline-parallel-size",
    "expert_parallel": "-ep --ep --ep-size --expert-parallel-size --enable-expert-parallel",
    "dummy_weights": "--dummy-weight --load-format",
    "max_context": "--max-model-len --context-length --session-len --max-seq-len --max-seq-len-override -c --ctx-size",
    "max_running": "--max-num-seqs --max-running-requests --max-batch-size --max-seqs-per-batch -np --parallel",
    "max_batch_tokens": "--max-num-batched-tokens --max-prefill-tokens --chunked-prefill-size --max-prefill-token-num "
    "--max-prefill-length --max-extend-length --max-num-tokens --max-tokens-per-batch --cb-max-batch-tokens "
    "-b --batch-size",
    "memory_fraction": "--gpu-memory-utilization --mem-fraction-static --cache-max-entry-count --memory-ratio "
    "--max-memory-utilization --cb-max-memory-percent --kv-cache-free-gpu-memory-fraction --free-gpu-memory-fraction",
    "prefix_cache": "--enable-prefix-caching --enable-prefix-cache --disable-radix-cache --cache-prompt --cache-type",
    "chunked_prefill": "--enable-chunked-prefill",
    "kv_cache": "--kv-cache-dtype --quant-policy -ctk -ctv --cache-type-k --cache-type-v",
    "quantization": "-q --model-format",
    "eager": "--enforce-eager --eager-mode --enable-graph --cb-use-cuda-graph --disable-cuda-graph",
    "speculative": "-sc --speculative-config --speculative-algorithm --speculative-num-draft-tokens "
    "--num-speculative-tokens --spec-type --spec-draft-n-max",
    "forced_acceptance": "--forced-acceptance --spec-synth-len --spec-synth-rates",
}
_SETTING_OF = {flag: key for key, flags in _FLAGS.items() for flag in flags.split()}
# Left out, these mean one GPU, real weights and real acceptance.
_ALWAYS_RECORDED = (*GPU_FACTORS, "dummy_weights", "forced_acceptance")
_MORE_GPUS = {"-pcp", "--prefill-context-parallel-size"}
_MODEL = {"--model", "--model-path", "-m", "-hf", "--hf-repo"}


def check(engine: Engine, values: Mapping[str, Any], effective: Mapping[str, Any]) -> None:
    """`values` are the user's settings, and `effective` those that the launch passes."""
    if "CUDA_VISIBLE_DEVICES" in values.get("env", {}):
        reason = "cannot take CUDA_VISIBLE_DEVICES in env, since its results would name other GPUs"
        raise Refusal(engine.label, reason, "Choose them with --gpus.")
    recorded = {**values, **effective}
    for word, following in pairwise((*values.get("args", ()), "")):
        flag, equals, value = word.partition("=")
        if flag.startswith("-") and (remedy := _remedy(engine, flag, value if equals else following, recorded)):
            raise Refusal(engine.label, f"cannot take {flag} in args, since its results would be wrong", remedy)


def _remedy(engine: Engine, flag: str, value: str, recorded: Mapping[str, Any]) -> str | None:
    flag = flag.replace("_", "-").replace("--no-", "--", 1)
    key = _SETTING_OF.get(flag, flag.removeprefix("--").replace("-", "_"))
    if flag in _MORE_GPUS:
        return "Use tensor_parallel, or start it with --command and give its count of GPUs in tensor_parallel."
    if flag in _MODEL:
        return "Name the model with the harness's --model, and a GGUF file with the setting gguf."
    if engine.name == "trtllm" and flag in ("--extra-llm-api-options", "--config"):
        return "That file carries the harness's settings: use those, or start it with --command."
    if flag == "--load-format" and value.lower() != "dummy" and not recorded.get(key):
        return None
    if flag == "--chunked-prefill-size" and (value.startswith("-") or not recorded.get("chunked_prefill")):
        key = "chunked_prefill"
    if key in _ALWAYS_RECORDED or (key in recorded and key not in PASSED):
        return f"Use the setting {key} instead: --set {engine.name}.{key}=..."
    return None

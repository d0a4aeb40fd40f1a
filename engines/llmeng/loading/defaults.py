"""Fill in the settings that depend on the device and the model."""

import torch
from msgspec.structs import replace

from engines.llmeng.awq.config import largest_group
from engines.llmeng.config import ModelConfig, Quantization
from engines.llmeng.settings import Settings, StartError
from engines.llmeng.support import check_limits, without_prefix_cache

MAX_RUNNING = {"cpu": 64, "cuda": 256}
MAX_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
MEMORY_FRACTION = {"cpu": 0.25, "cuda": 0.92}


def choose_device(asked: Settings) -> str:
    has_gpu = asked.device != "cpu" and torch.cuda.is_available()
    if asked.device == "cuda" and not has_gpu:
        raise StartError(f"--device cuda: torch {torch.__version__} sees no CUDA device; use --device cpu")
    return "cuda" if has_gpu else "cpu"


def resolve(asked: Settings, config: ModelConfig) -> Settings:
    device = choose_device(asked)
    has_gpu = device == "cuda"
    check_limits(replace(asked, device=device), config)

    if has_gpu and asked.kv_cache == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        raise StartError("--kv-cache fp8 needs a GPU with FP8 (Ada, Hopper or newer); use int4, or go without it")

    max_context = asked.max_context or config.max_positions
    whole_prompt = 0 if asked.chunked_prefill else max_context
    max_batch_tokens = asked.max_batch_tokens or max(MAX_BATCH_TOKENS[device], whole_prompt)
    if max_batch_tokens < whole_prompt:
        raise StartError(f"--no-chunked-prefill needs --max-batch-tokens of at least --max-context ({max_context})")

    dtype = asked.dtype
    if dtype == "auto" and has_gpu:
        has_bfloat16 = torch.cuda.get_device_capability() >= (8, 0)
        dtype = "bfloat16" if has_bfloat16 and config.stored_dtype != "float16" else "float16"
        if dtype == "float16" and config.overflows_float16:
            dtype = "bfloat16" if has_bfloat16 else "float32"
    settings = replace(
        asked,
        device=device,
        dtype="float32" if dtype == "auto" else dtype,
        max_context=max_context,
        max_running=min(asked.max_running or MAX_RUNNING[device], max_batch_tokens),
        max_batch_tokens=max_batch_tokens,
        prefix_cache=asked.prefix_cache and not without_prefix_cache(asked),
        quantization=config.quantization.method,
        memory_fraction=asked.memory_fraction or MEMORY_FRACTION[device],
    )
    return settings if has_gpu else replace(settings, eager=True, attention="sdpa", megakernel="off")


def as_served(asked: Settings, config: ModelConfig) -> ModelConfig:
    """With the quantization that the weights will have once loaded. `check_features` has refused what cannot be."""
    if asked.quantization in ("auto", config.quantization.method):
        return config
    widths = config.hidden, config.mlp, config.heads * config.head_dim
    group = largest_group(*widths) if asked.quantization == "awq" else 0
    return replace(config, quantization=Quantization(asked.quantization, group))

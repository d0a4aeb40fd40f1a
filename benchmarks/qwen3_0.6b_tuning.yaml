# Each engine at its best on the batch of the small shape: see docs/tuning.md. Run it with `harness tune`.
engines:
  # The trimmed builds have only FlashAttention 3, so no start is spent on another. With full builds, drop both settings.
  - {engine: vllm, settings: {attention_backend: FLASH_ATTN}}
  - {engine: sglang, settings: {attention_backend: fa3}}
  - llmeng
models: Qwen/Qwen3-0.6B
# No max_context: SGLang captures no graph for a batch of prompts that is longer than that.
settings: {dummy_weights: true, dtype: bfloat16}
data: in_out_1024_128
rate_type: throughput
requests: 256
budget: 4
repeats: 2

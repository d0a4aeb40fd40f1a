# The in-tree engine with and without quantization: see docs/performance.md.
engines:
  - {engine: llmeng, label: bf16}
  - {engine: llmeng, label: awq, settings: {quantization: awq}}
  - {engine: llmeng, label: int4-cache, settings: {kv_cache: int4}}
models: Qwen/Qwen3-8B
settings: {dummy_weights: true, dtype: bfloat16, max_context: 8192}  # At 4,096, 256 seats could not fill int4.
repeats: 2
loads:
  - {data: in_out_1024_128, rate_type: throughput, requests: 256, warmup: 8}
  - {data: in_out_128_256, rate_type: throughput, requests: 16, warmup: 0}
  - {data: in_out_128_1024, rate_type: synchronous, requests: 1, warmup: 0}

# The published comparison in FP8: see docs/performance.md.
engines:
  - llmeng
  - {engine: llmeng, label: llmeng-fp8-cache, settings: {kv_cache: fp8}}
  - vllm
  # The setting that won the tuning at the small shape.
  - {engine: vllm, label: vllm-large-steps, settings: {max_batch_tokens: 32768, api_server_count: 4}}
models: Qwen/Qwen3-8B
settings: {dummy_weights: true, dtype: bfloat16, quantization: fp8, max_context: 4096}
repeats: 1
loads:
  - {data: in_out_1024_128, rate_type: throughput, requests: 256, warmup: 32}
  - {data: in_out_900_300, rate_type: concurrency, concurrency: 48, requests: 144, warmup: 0}
  - {data: in_out_128_1024, rate_type: synchronous, requests: 1, warmup: 0}

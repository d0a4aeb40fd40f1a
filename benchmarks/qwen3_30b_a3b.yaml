# The published comparison on a mixture of experts: see docs/performance.md.
engines:
  - llmeng
  - engine: vllm
    settings: {args: --kv-cache-memory-bytes 13589544960}  # the 138,240 tokens that llmeng has on an 80 GB H100
  - engine: sglang
    settings: {memory_fraction: 0.91, args: --max-total-tokens 138240}
models: Qwen/Qwen3-30B-A3B
settings: {dummy_weights: true, dtype: bfloat16, max_context: 4096}
repeats: 2
loads:
  - {data: in_out_1024_128, rate_type: throughput, requests: 256, warmup: 32}
  - {data: in_out_128_1024, rate_type: synchronous, requests: 2, warmup: 0}

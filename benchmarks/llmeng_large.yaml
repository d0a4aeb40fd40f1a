# The in-tree engine alone on its other large shapes: see docs/performance.md.
engines: llmeng
models: [Qwen/Qwen3-32B, Qwen/Qwen3.5-9B]
settings: {dummy_weights: true, dtype: bfloat16, max_context: 4096}
repeats: 1
loads:
  - {data: in_out_1024_128, rate_type: throughput, requests: 16, warmup: 0}
  - {data: in_out_128_256, rate_type: synchronous, requests: 1, warmup: 0}

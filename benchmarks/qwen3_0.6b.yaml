# The published comparison at the small shape: see docs/performance.md.
engines: [llmeng, vllm, sglang]
models: Qwen/Qwen3-0.6B
# No max_context: SGLang captures no graph for a batch of prompts that is longer than that.
settings: {dummy_weights: true, dtype: bfloat16}
repeats: 1
loads:
  - {data: in_out_128_1024, rate_type: synchronous, requests: 2, warmup: 1}
  - {data: in_out_1024_128, rate_type: throughput, requests: 256}
  - {data: in_out_1024_128, rate_type: constant, rate: 66, requests: 330}

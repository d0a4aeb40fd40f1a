# Speculation at an equal rate of acceptance: see docs/llmeng-speculation.md.
engines: [llmeng, vllm]
models: Qwen/Qwen3-8B
settings:
  dummy_weights: true
  dtype: bfloat16
  max_context: 4096
  max_running: 16
  speculative: "draft:3:Qwen3-0.6B"  # a folder, like the model
  forced_acceptance: 0.67
repeats: 1
loads:
  - {data: in_out_128_512, rate_type: synchronous, requests: 2, warmup: 1}
  - {data: in_out_128_512, rate_type: concurrency, concurrency: 16, requests: 16, warmup: 0}

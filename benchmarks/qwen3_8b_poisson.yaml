# The published comparison on mixed lengths that arrive at random: see docs/performance.md.
engines: [llmeng, vllm]
models: Qwen/Qwen3-8B
settings: {dummy_weights: true, dtype: bfloat16, max_context: 32768}
repeats: 1
loads:
  - {data: "input=100-4000:output=20-300", rate_type: poisson, rate: 8, requests: 128, warmup: 4}

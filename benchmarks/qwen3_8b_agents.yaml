# Recorded coding agents, without their pauses: see docs/performance.md, which says how to get the file.
engines: [llmeng, vllm]
models: Qwen/Qwen3-8B
settings: {dummy_weights: true, max_context: 12288}
repeats: 1
loads:
  - {data: "mlperf_agentic_2x8.jsonl:max_think=0", rate_type: concurrency, concurrency: 16, requests: 16, warmup: 0}

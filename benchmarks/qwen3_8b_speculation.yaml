# What a step of speculation costs in the in-tree engine: see docs/performance.md.
engines:
  - {engine: llmeng, label: plain}
  - {engine: llmeng, label: ngram, settings: {speculative: "ngram:3"}}
  - {engine: llmeng, label: draft, settings: {speculative: "draft:3:Qwen3-0.6B"}}  # a folder, like the model
models: Qwen/Qwen3-8B
settings: {dummy_weights: true, dtype: bfloat16, max_context: 4096}
repeats: 1
loads:
  - {data: in_out_128_512, rate_type: synchronous, requests: 1, warmup: 0}

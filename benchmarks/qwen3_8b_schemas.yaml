# One request with and without a schema: see docs/performance.md. The schema asks for more than a reply has room for.
engines: [llmeng]
models: Qwen/Qwen3-8B
settings: {dummy_weights: true, max_context: 4096}
sampling: {temperature: 1}
repeats: 1
data: [people_plain.jsonl, people_schema.jsonl]
rate_type: concurrency
concurrency: 64
requests: 256

# What the routing policy does to the prefix cache. docs/deployments.md has the command and the figures.
# Five prefixes and two replicas: round robin shows each prefix to both, and cache_aware to one.
name: routers-on-a-cpu
engines: [llmeng]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
gpus: []
settings:
  replicas: 2
  router: [round_robin, cache_aware]
data: ["in_out_144_4:prefix=128:groups=5"]
rate_type: concurrency
concurrency: 2
requests: 20
warmup: 0
repeats: 3
seed: 1

# What the routing policy does to the prefix cache. docs/deployments.md has the command and the figures.
# Nine prefixes and two replicas: round robin shows each prefix to both, and cache_aware to one.
name: routers-on-a-cpu
engines: [llmeng]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
gpus: []
settings:
  replicas: 2
  router: [round_robin, cache_aware]
data: ["in_out_288_4:prefix=256:groups=9"]
rate_type: concurrency
concurrency: 2
requests: 36
warmup: 0
repeats: 2
seed: 1

"""xLLM. It runs one process for each device, on neighbouring ports, and the first serves the API."""

from engines.adapters.flags import Table, check_experts, is_half_of_a_split, refuse, served_name, speculating, translate
from engines.adapters.parsers import parser_flags
from engines.settings import levelled, speculation
from engines.spec import Adapter, Dialect, Engine, Launch, Site

OPEN_REQUESTS = 16384
FLAGS: Table = {
    "dtype": {"auto": ()},
    "data_parallel": "--dp_size",
    "expert_parallel": "--ep_size",
    "max_running": "--max_seqs_per_batch",
    "max_batch_tokens": "--max_tokens_per_batch",
    "memory_fraction": "--max_memory_utilization",
    "prefix_cache": {True: ("--enable_prefix_cache=true",), False: ("--enable_prefix_cache=false",)},
    "chunked_prefill": {True: ("--enable_chunked_prefill=true",), False: ("--enable_chunked_prefill=false",)},
    "eager": {True: ("--enable_graph=false",), False: ("--enable_graph=true",)},  # graphs are off by default
}
ALGORITHMS = {"mtp": "MTP", "eagle3": "Eagle3", "ngram": "Suffix"}
SUFFIX = "suffix decoding: guesses from a suffix tree of all requests' tokens, up to 64 deep"


def launch(engine: Engine, site: Site) -> Launch:
    values = levelled(engine, own_batch_tokens=10240)
    values.setdefault("eager", False)
    flags, effective = translate(values, FLAGS)
    flags += parser_flags(engine, "xllm")
    effective["tensor_parallel"] = values.get("tensor_parallel", 1)
    if "speculative" in values:
        asked = speculation(values["speculative"])
        if asked.method not in ALGORITHMS:
            refuse(engine, f"speculative={asked.method}", f"It takes {', '.join(ALGORITHMS)}.")
        if asked.method != "ngram" and not asked.folder:
            remedy = f"It needs the draft's weights in a folder: use {asked.method}:{asked.tokens}:FOLDER."
            refuse(engine, f"speculative={values['speculative']}", remedy)
        effective |= speculating(values, SUFFIX if asked.method == "ngram" else ALGORITHMS[asked.method])
        flags += ["--speculative_algorithm", ALGORITHMS[asked.method], "--num_speculative_tokens", str(asked.tokens)]
        flags += ["--draft_model", asked.folder] if asked.folder else []
    flags += _mode(engine)
    # It rejects requests beyond this number, 200 by default. The number also sizes a pool, so 0 is not "no limit".
    flags += ["--max_concurrent_requests", str(max(OPEN_REQUESTS, 2 * engine.peak))]
    name = served_name(engine)
    ranks = effective["tensor_parallel"] * values.get("data_parallel", 1)
    check_experts(engine, values, ranks)
    commands = tuple(
        (
            *(site.program("xllm"), "--model", site.model, "--model_id", name, "--host", site.host),
            *("--port", str(site.port + rank), "--device_id", str(rank), "--node_rank", str(rank)),
            *("--nnodes", str(ranks), "--master_node_addr", f"127.0.0.1:{site.port + ranks}", *flags),
            *(_split_flags(engine, site.port + ranks + 1, rank) if is_half_of_a_split(engine) else ()),
        )
        for rank in range(ranks)
    )
    return Launch(commands=commands, served_name=name, effective=effective)


def _split_flags(engine: Engine, free_port: int, rank: int) -> tuple[str, ...]:
    """Its default transfer, LlmDataDist, is for Ascend chips."""
    return (
        *("--enable_disagg_pd=true", "--instance_role", engine.role.upper(), "--etcd_addr", engine.registry),
        *("--disagg_pd_port", str(free_port), "--transfer_listen_port", str(free_port + 1 + rank)),
        *("--kv_cache_transfer_type", "Mooncake"),
    )


def _mode(engine: Engine) -> list[str]:
    if engine.api == "embeddings" and engine.batch > 1:
        refuse(engine, f"batch={engine.batch}", "Its embeddings API takes one text in a request: use batch=1.")
    if engine.api == "rerank" and engine.model_type == "qwen3":
        return ["--enable_qwen3_reranker=true"]
    if engine.pools:  # with any other model, it ranks by the cosine of embeddings
        return ["--task", "embed"]
    vision = ["--backend", "vlm", "--limit_image_per_prompt", str(engine.images)] if engine.images else []
    return [*vision, "--enable_schedule_overlap=true"]  # off by default, and on in its makers' launch scripts


ADAPTER = Adapter(
    name="xllm",
    version="0.10.0",
    launch=launch,
    dialect=Dialect(
        forms=("text", "chat"),
        health="/health",
        metrics_path="/brpc_metrics",
        metrics={
            "running": "num_running_requests",
            "waiting": "num_waiting_requests",
            "kv_usage": "kv_cache_utilization_perc",
            "prefix_hit_tokens": "prefix_cache_match_length_total",
        },
        owner="xllm",
    ),
    apis=("messages", "embeddings", "rerank"),
    takes_images=True,
    devices=("cuda",),
    program="xllm",
    remedy="Build it and name the program's folder with --set xllm.venv=DIR, or an image of it with xllm.image=NAME.",
    model_folder=True,
    listens_everywhere=True,
    disaggregates=True,
)

"""One rule for each code. Each gives its evidence, or None where the signs do not decide it."""

import numpy as np

from reports import findings
from reports.bottlenecks.signs import CpuLoad, Signs, gauges_in
from reports.grouping import group_by, listed
from reports.store.records import Flags

LEAST_SAMPLES = 2  # that show a queue
LEAST_QUEUED_SHARE = 0.15  # of the samples
LEAST_PREEMPTED_SHARE = 0.02  # of the requests
FULL_CACHE = 0.95
FULL_BATCH = 0.97
FULL_CORE = 0.85
IDLE_GPU = 0.25
# Of the data sheet's peaks, which no program reaches.
NEAR_BANDWIDTH = 0.6
NEAR_COMPUTE = 0.5
MOSTLY_PREFILL = 0.5
STALLED = 0.3
SHORT_PROMPT = 32  # tokens; its wait is mostly a request's fixed cost
IDLE_ENGINE = 0.3
SMALL_BATCH = 32


def uneven_replicas(signs: Signs) -> str | None:
    for role, members in group_by(signs.trial.members, lambda member: member.role).items():
        times = gauges_in(members[0].series, signs.span).times
        gauges = [gauges_in(member.series, signs.span, times) for member in members]
        running, waiting = np.array([each.running for each in gauges]), np.array([each.waiting for each in gauges])
        held = running + waiting
        has_room = (waiting == 0) & ~(np.array([each.kv_usage for each in gauges]) >= 0.8)
        has_room &= (running <= 0.7 * running.max(axis=0)) & (running + 2 <= held.max(axis=0))
        # A prompt that waits for one step is no queue.
        queued = waiting >= np.maximum(0.1 * running, 1)
        if _often(uneven := queued.any(axis=0) & has_room.any(axis=0), 2 * LEAST_QUEUED_SHARE):
            return (
                f"In {_of_samples(uneven)}, one of the {len(members)} members with the role {role} had a queue while "
                f"another had room. The fullest held {held.max(axis=0)[uneven].mean():,.0f} requests on average, "
                f"and the emptiest {held.min(axis=0)[uneven].mean():,.0f}."
            )
    return None


def kv_cache_full(signs: Signs) -> str | None:
    gauges, preempted = signs.gauges, signs.metrics.preemptions or 0
    held_up = waited_for_cache(signs)
    size = f" of {signs.cache_tokens:,} tokens" if signs.cache_tokens else ""
    put_back = f"The engine preempted {preempted:,.0f} time{'' if preempted == 1 else 's'}"
    if _often(held_up) and held_up.sum() >= _waited_at_cap(signs).sum():
        return (
            f"In {_of_samples(held_up)}, {np.median(gauges.waiting[held_up]):,.0f} requests waited while "
            f"{np.median(gauges.running[held_up]):,.0f} filled {np.median(gauges.kv_usage[held_up]):.0%} of the "
            f"KV cache{size}." + f" {put_back}." * bool(preempted)
        )
    if preempted >= max(LEAST_PREEMPTED_SHARE * signs.requests, 1) and (gauges.kv_usage >= 0.8).any():
        fullest = np.nanmax(gauges.kv_usage)
        return f"{put_back} in {signs.requests:,} requests, and the KV cache{size} was up to {fullest:.0%} full."
    return None


def waited_for_cache(signs: Signs) -> Flags:
    """The samples with a queue and no room for one more request. SGLang also keeps room for the replies to come."""
    gauges = signs.gauges
    full = gauges.kv_usage >= FULL_CACHE
    if signs.cache_tokens:
        own = signs.prompt_tokens - signs.cached_tokens
        needed = own + signs.output_tokens * (gauges.running / 2 * (signs.trial.cell.engine == "sglang") + 1)
        full |= (gauges.kv_usage >= 0.5) & ((1 - gauges.kv_usage) * signs.cache_tokens < needed)
    return (gauges.waiting > 0) & full & ~_waited_at_cap(signs)


def batch_cap(signs: Signs) -> str | None:
    gauges, capped = signs.gauges, _waited_at_cap(signs)
    where = f"its cap of {signs.batch_cap or 0:,}"
    if signs.batch_cap is None and (queued := gauges.waiting > 0).any() and signs.phases.prefill_share < STALLED:
        # The server does not tell its cap, but a batch that stands still beside a queue and a free cache shows it.
        capped = queued & (gauges.running == gauges.running.max()) & (gauges.kv_usage < 0.5)
        where = f"{gauges.running.max():,.0f} and the KV cache had room"
        if capped.sum() < max(0.8 * queued.sum(), 4) or not gauges.running.max():
            return None
    if not _often(capped):
        return None
    waiting = gauges.waiting[capped].max()
    return f"In {_of_samples(capped)}, up to {waiting:,.0f} requests waited while the batch stood at {where}."


def _waited_at_cap(signs: Signs) -> Flags:
    return (signs.gauges.waiting > 0) & (signs.gauges.running >= FULL_BATCH * (signs.batch_cap or np.inf))


def host(signs: Signs) -> str | None:
    """A full core alone shows nothing: engines spin while they wait for the GPU, and some while they are idle."""
    in_step = signs.trial.cell.gpus == signs.settings.get("tensor_parallel", 1)  # or else a GPU may just lack work
    full, idle = full_cores(signs), signs.gpu_idle or 0
    if not (in_step and full and idle >= IDLE_GPU and signs.phases.open_share >= 0.8):
        return None
    named = [
        f"{load.name} used {load.cores:.2f} cores ({load.thread_cores:.2f} in its {load.thread} thread)"
        for load in {load.name: load for load in reversed(full)}.values()
    ]
    return f"The GPU was idle for {idle:.0%} of the time with requests open, while {listed(named[::-1][:3])}."


def full_cores(signs: Signs) -> list[CpuLoad]:
    """Python's threads take turns, so a process can be at its limit with no thread that fills a core."""
    return [load for load in signs.processes if load.cores >= FULL_CORE]


def compute(signs: Signs) -> str | None:
    share = signs.metrics.compute_share or 0
    if share < NEAR_COMPUTE:
        return None
    return (
        f"The arithmetic came to {share:.0%} of the GPU's peak. "
        f"Prompts took {signs.phases.prefill_share:.0%} of the time."
    )


def memory_bandwidth(signs: Signs) -> str | None:
    share, model, batch = signs.metrics.bandwidth_share or 0, signs.trial.server.model, signs.phases.mean_open
    decode_share = 1 - signs.phases.prefill_share
    if share < NEAR_BANDWIDTH * decode_share or decode_share <= 1 - STALLED:
        return None
    if signs.most_open > 1:  # the share is too high if a step reads a shared prefix once, or favours some experts
        spread = batch * (model.experts_per_token or 1) >= 4 * (model.experts or 0)
        if signs.cached_tokens > 0.2 * signs.prompt_tokens:
            return None
        if model.experts and (not spread or signs.settings.get("dummy_weights")):
            return None
    decoding = signs.phases.open_share - signs.phases.prefill_share
    return (
        f"Reading the weights and the KV cache took {share:.0%} of the GPU's peak bandwidth, "
        f"at a mean of {batch:,.1f} open requests. Decoding took {decoding:.0%} of the time."
    )


def prefill(signs: Signs) -> str | None:
    phases = signs.phases
    if signs.trial.cell.task:  # a batch has no other phase
        return None
    # Without gauges, a URL's wait for a first token may be the network's, or that of a queue behind other clients.
    if signs.trial.server.on == "url" and not len(signs.gauges.times):
        return None
    # With too few samples to show a queue, the wait may as well be for a place in the batch.
    if len(signs.gauges.times) < LEAST_SAMPLES and signs.most_open > (signs.batch_cap or np.inf):
        return None
    if (signs.gpu_idle or 0) >= IDLE_GPU or phases.open_share < 1 - IDLE_ENGINE:
        return None
    if (uncached := signs.prompt_tokens - signs.cached_tokens) < SHORT_PROMPT:
        return None
    prompts = f"Prompts of {uncached:,.0f} uncached tokens on average"
    if phases.prefill_share >= MOSTLY_PREFILL:
        return f"{prompts} took {phases.prefill_share:.0%} of the time."
    if phases.stalled_share >= STALLED and phases.usual_gap_s:
        return (
            f"{prompts} stalled the replies for {phases.stalled_share:.0%} of their time. "
            f"With no prompt in the way, a token came every {1000 * phases.usual_gap_s:,.1f} ms."
        )
    return None


def underloaded(signs: Signs) -> str | None:
    metrics, phases, waiting = signs.metrics, signs.phases, signs.gauges.waiting
    no_queue = signs.most_open == 1 or (len(waiting) >= 3 and (waiting > 0).mean() <= 0.05)
    if not no_queue or metrics.preemptions or findings.SATURATED.code in signs.findings:
        return None
    if 1 - phases.open_share >= IDLE_ENGINE:
        return f"Nothing waited, and the engine had no request for {1 - phases.open_share:.0%} of the time."
    if metrics.bandwidth_share is None or metrics.compute_share is None or signs.gpu_idle is None:
        return None
    far = metrics.bandwidth_share / NEAR_BANDWIDTH + metrics.compute_share / NEAR_COMPUTE < 0.8
    if not far or signs.gpu_idle >= 0.15 or phases.mean_open > SMALL_BATCH:
        return None
    return (
        f"Nothing waited. At a mean of {phases.mean_open:,.1f} open requests, the work came to "
        f"{metrics.bandwidth_share:.0%} of the GPU's bandwidth and {metrics.compute_share:.1%} of its arithmetic."
    )


def _often(samples: Flags, share: float = LEAST_QUEUED_SHARE) -> bool:
    return bool(samples.sum() >= max(LEAST_SAMPLES, share * len(samples)))


def _of_samples(samples: Flags) -> str:
    return f"{samples.sum():,} of {len(samples):,} samples"

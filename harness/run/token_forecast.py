"""How many tokens a plan will send to each server, as --token-budget counts them."""

from collections.abc import Iterator

from harness.job.budget import account_of, is_exact, planned_sessions, session_tokens
from harness.plan.planner import Plan
from harness.suite.loads import to_load
from reports.grouping import group_by

PROBE_TOKENS = 600  # roughly, at each start


def forecast(plan: Plan) -> Iterator[str]:
    for account, jobs in group_by(plan.jobs, lambda job: account_of(job.engine)).items():
        tokens, exact, open_cells = 0.0, True, 0
        for job in jobs:
            workloads = {workload.name: workload for workload in plan.models[job.engine.model].workloads}
            for data, _, step in job.tasks():
                workload = None if step.is_search else workloads.get(data.name)
                if workload and (sessions := planned_sessions(load := to_load(step, workload), workload)):
                    tokens += len(job.repeats) * sessions * session_tokens(workload)
                    exact &= is_exact(workload) and (bool(load.requests) or load.rate_type == "constant")
                else:
                    open_cells += 1
        has_images = any(each.images for job in jobs for each in plan.models[job.engine.model].workloads)
        name = ", ".join(dict.fromkeys(job.engine.label for job in jobs))
        yield f"{name if len(name) < 80 else account}: {_describe(tokens, exact, open_cells, len(jobs), plan)}" + (
            " Images come on top: only the server can count them." if has_images else ""
        )


def _describe(tokens: float, exact: bool, open_cells: int, starts: int, plan: Plan) -> str:
    budget, probes = plan.suite.token_budget, PROBE_TOKENS * starts
    text = f"{'' if exact else 'about '}{tokens:,.0f} tokens, and about {probes:,} in probes."
    if open_cells:
        unknown = "Searches, timed closed loops and data that was not checked cannot be counted beforehand"
        limit = f"--token-budget stops them at {budget:,} tokens in all" if budget else "--token-budget caps them"
        text = f"{text if tokens else 'not known.'} {unknown}: {limit}."
    return text + (
        f" That is over the budget of {budget:,}, so the run will stop early." if budget and tokens > budget else ""
    )

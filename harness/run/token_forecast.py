"""How many tokens a plan will send to each server, as --token-budget counts them."""

from collections.abc import Iterator

from harness.job.budget import account_of, is_exact, planned_sessions, session_tokens
from harness.plan.planner import Plan
from harness.suite.loads import to_load
from reports.grouping import group_by
from workloads.workload import Workload

PROBE_TOKENS = 600  # roughly, at each start


def forecast(plan: Plan) -> Iterator[str]:
    for account, jobs in group_by(plan.jobs, lambda job: account_of(job.engine)).items():
        tokens, exact, open_cells, notes = 0.0, True, 0, set()
        for job in jobs:
            model = plan.models[job.engine.model]
            workloads = {workload.name: workload for workload in model.workloads or model.estimated}
            for data, _, step in job.tasks():
                workload = None if step.is_search else workloads.get(data.name)
                if workload and (sessions := planned_sessions(load := to_load(step, workload), workload)):
                    tokens += len(job.repeats) * sessions * session_tokens(workload)
                    exact &= is_exact(workload) and (bool(load.requests) or load.rate_type == "constant")
                    notes |= {*_caveats(workload)}
                else:
                    open_cells += 1
        name = ", ".join(dict.fromkeys(job.engine.label for job in jobs))
        sentences = _describe(tokens, exact, open_cells, len(jobs), plan), *sorted(notes)
        yield f"{name if len(name) < 80 else account}: {' '.join(sentences)}"


def _caveats(workload: Workload) -> Iterator[str]:
    if workload.images:
        yield "Images come on top: only the server can count them."
    if workload.tokenizer is None:
        yield "Without a tokenizer, four bytes count as a token."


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

"""Starts one engine and keeps it up, for a user's own clients."""

from collections.abc import Callable

from harness.backends import backend_for
from harness.errors import InputError
from harness.interrupts import interruptible
from harness.job.weights import model_facts_of
from harness.plan.candidates import choose_engines
from harness.plan.demand import with_demand
from harness.plan.models import ModelInfo
from harness.suite.loads import Step
from harness.suite.spec import Suite


def serve(suite: Suite, port: int, say: Callable[[str], None]) -> None:
    backend = backend_for(suite)
    candidates, _ = choose_engines(backend)
    if len(candidates) != 1:
        raise InputError("Only one engine can be served. Give one --engine, one --model and one value for each --set.")
    engine = candidates[0].engine
    with interruptible():
        backend.check_fit(engine, facts := model_facts_of(engine))
        any_load = Step(rate_type="sweep")  # its clients are not known
        backend.serve(with_demand(engine, [any_load], ModelInfo(facts), suite), port, say)

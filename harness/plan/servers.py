"""Asks the servers that are already running what they serve."""

import logging
import os
import shlex
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from engines.launchers import launcher_for
from engines.server.facts import server_facts
from engines.server.health import wait_healthy
from engines.spec import Engine
from harness.job.served_model import served_model
from harness.plan.candidates import Candidate

log = logging.getLogger(__name__)


def query_running(candidates: list[Candidate]) -> list[Candidate]:
    queried = [each if launcher_for(each.engine).managed else query(each) for each in candidates]
    if any(after.engine.model != before.engine.model for before, after in zip(candidates, queried, strict=True)):
        warn_of_other_names([each.engine for each in queried if each.engine.model])
    return queried


def query(candidate: Candidate) -> Candidate:
    """The candidate with the model, version and context that its server reports."""
    engine, launcher = candidate.engine, launcher_for(candidate.engine)
    with launcher.start(Path(os.devnull)) as running:
        wait_healthy(running, launcher.ready_timeout_s)
        facts = server_facts(running)
    served = served_model(engine, facts)
    model = engine.model or served
    return replace(candidate, engine=structs.replace(engine, model=model), version=facts.version, facts=facts)


def warn_of_other_names(engines: list[Engine]) -> None:
    """Only the user can know that two names mean one model."""
    if len(names := dict.fromkeys(engine.model for engine in engines)) > 1:
        # A started engine's name stays, and else one that may lead to a tokenizer on the hub.
        model = min(engines, key=lambda engine: (bool(engine.url), "/" not in engine.model)).model
        others = [f"{each.label}.served_name={each.model}" for each in engines if each.url and each.model != model]
        log.warning(
            "The servers name different models (%s), so they are not ranked. If it is one model, add: %s",
            ", ".join(names),
            shlex.join(["--model", model, *(word for other in others for word in ("--set", other))]),
        )

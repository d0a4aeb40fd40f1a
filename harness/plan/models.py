"""What can be known of a model and its workloads before any engine serves it."""

from collections import Counter
from dataclasses import dataclass, field, replace

from engines.launchers import launcher_for
from harness.errors import InputError
from harness.host import hub
from harness.job.spec import workload_of
from harness.job.weights import model_facts_of
from harness.plan.candidates import Candidate
from harness.plan.endpoints import data_api
from harness.suite.loads import load_specs
from harness.suite.spec import Suite
from reports.store.records import ModelFacts
from workloads.catalog import check_files
from workloads.definition import Definition
from workloads.errors import WorkloadError
from workloads.workload import Workload


@dataclass(frozen=True)
class ModelInfo:
    facts: ModelFacts = field(default_factory=ModelFacts)
    tokenizer: str | None = None
    context: int | None = None
    api: str | None = None  # the one for which its workloads are read
    workloads: list[Workload] = field(default_factory=list)  # empty where they cannot be opened yet
    unknown: str | None = None  # why not
    estimated: list[Workload] = field(default_factory=list)  # in that case, those that open without a tokenizer


def inspect_models(candidates: list[Candidate], suite: Suite, dry_run: bool) -> dict[str, ModelInfo]:
    names = dict.fromkeys(each.engine.model for each in candidates)
    return {model: inspect_model(model, candidates, suite, dry_run) for model in names}


def inspect_model(model: str, candidates: list[Candidate], suite: Suite, dry_run: bool) -> ModelInfo:
    engines = [each.engine for each in candidates if each.engine.model == model]
    started = [engine for engine in engines if launcher_for(engine).known_engine]
    running = [each.facts for each in candidates if each.facts and each.engine.model == model]
    api = data_api(engines)
    named = suite.tokenizer or (model if started else None)
    try:
        facts = model_facts_of(started[0]) if started else ModelFacts()
        limits = [
            *(each.context for each in running),
            *(engine.settings.get("max_context") or facts.context for engine in started),
        ]
        tokenizer = hub.find_tokenizer(named, model, *(each.root for each in running))
        info = ModelInfo(facts, named or tokenizer, min(filter(None, limits), default=None), api)
    except hub.HubError as error:
        if not dry_run:
            raise
        return ModelInfo(tokenizer=named, api=api, unknown=str(error))
    if tokenizer is None and (dry_run or not model):
        estimated = [each for data in suite.data if (each := open_without_tokenizer(data, api))]
        why = "No tokenizer is known for this model" if model else "The server will name its model"
        return replace(info, unknown=f"{why}. Give --tokenizer to check the data now.", estimated=estimated)
    if dry_run and any(map(on_hub, suite.data)):
        return replace(info, unknown="The data is on the hub, and a dry run does not download it.")
    workloads = [workload_of(data, tokenizer, info.context, api) for data in suite.data]
    return replace(info, workloads=workloads)


def open_without_tokenizer(data: Definition, api: str | None) -> Workload | None:
    try:
        return None if on_hub(data) else workload_of(data, None, None, api)
    except WorkloadError as error:
        if "--tokenizer" not in str(error):
            raise
        return None


def on_hub(data: Definition) -> bool:
    return any(map(hub.HUB_FILE.fullmatch, data.files))


def data_of(suite: Suite) -> list[Definition]:
    definitions = list(dict.fromkeys(data for load in load_specs(suite) for data in load.data))
    for data in definitions:
        if not on_hub(data):
            check_files(data)
    for name, count in Counter(data.name for data in definitions).items():
        if count > 1:
            raise InputError(f"Two workloads are called {name!r}. Name each, as in FILE:name=first.")
    return definitions

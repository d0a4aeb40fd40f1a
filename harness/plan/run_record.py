"""The run as it is stored: all that was asked for, without secrets. A resumed run must come to the same."""

from collections.abc import Container
from typing import Any

import msgspec
from msgspec import NODEFAULT, Struct, structs

from engines import PROJECT_VERSION
from engines.catalog import plugin_of
from engines.redact import redact, redact_command, redact_invocation, redact_settings
from harness.host import hub
from harness.host.machine import now, this_machine
from harness.plan.candidates import Candidate
from harness.plan.models import ModelInfo
from harness.plan.secret_digest import hidden_digest
from harness.suite.loads import Step
from harness.suite.spec import FLAGS, LoadSpec, Suite, flag_name
from reports.store.records import Run, Skipped
from reports.store.run_folder import new_run_id
from reports.store.suite import RecordedEngine, RecordedLoad, RecordedSuite

# These are stored as they expanded, under `engines` and `loads`, or make no difference to any result.
_NOT_AS_GIVEN = {
    *LoadSpec.__struct_fields__,
    "name",
    "tag",
    "peak",
    "engines",
    "models",
    "settings",
    "loads",
    "parallel",
}
_NOT_AS_GIVEN |= {"budget", "space", "objective"}  # a tuning stores these with its study
_NOT_AS_GIVEN |= {"baseline"}  # stored with the run, and no part of what is measured
_NOT_AS_GIVEN |= {"repo", "good", "bad", "build", "metric", "threshold"}  # and a bisection these


def new_run(suite: Suite, command: str, skipped: list[Skipped], asked: RecordedSuite) -> Run:
    return Run(
        id=new_run_id(),
        started_at=now(),
        command=redact_invocation(command),
        harness_version=PROJECT_VERSION,
        seed=suite.seed or 0,
        machine=this_machine(),
        name=suite.name,
        tag=suite.tag,
        baseline=suite.baseline,
        slo=suite.slo,
        price_per_hour=suite.price_per_hour,
        price_per_gpu_hour=suite.price_per_gpu_hour,
        peak=suite.peak,
        max_failed_share=suite.max_failed_share,
        skipped=skipped,
        suite=asked,
    )


def recorded_suite(
    suite: Suite, candidates: list[Candidate], steps: list[Step], models: dict[str, ModelInfo]
) -> RecordedSuite:
    revisions = {name: model.facts.revision or hub.folder_digest(name) for name, model in models.items()}
    engines = [
        RecordedEngine(
            label=each.engine.label,
            engine=each.engine.name,
            model=each.engine.model,
            url=each.engine.url and redact(each.engine.url),
            command=each.engine.command and redact_command(each.engine.command, each.engine.model),
            settings=redact_settings(each.engine.settings),
            api_key_env=each.engine.api_key_env if each.engine.api_key_env != suite.api_key_env else None,
            hidden_digest=hidden_digest(each.engine, suite.seed),
            version=each.version,
            plugin=plugin_of(each.engine),
            context=each.facts.context if each.facts else None,
            model_revision=revisions[each.engine.model],
            data_digests=[workload.digest for workload in models[each.engine.model].workloads],
        )
        for each in candidates
    ]
    foreign = {key for key, flag in FLAGS.items() if flag.only_on and suite.on not in flag.only_on}
    fields = _stored_keys(suite, RecordedSuite, without=_NOT_AS_GIVEN | foreign)
    warmups = {step.warmup for step in steps}
    fields |= {
        "engines": engines,
        "loads": [_stored_keys(step, RecordedLoad, without={"warmup_in_id"}) for step in steps],
        "warmup": warmups.pop() if len(warmups) == 1 else None,
        "data": [msgspec.json.decode(data.written) for data in suite.data],
        "data_by_name": {data.name: data.text for data in suite.data},
    }
    return msgspec.json.decode(msgspec.json.encode(fields), type=RecordedSuite)


def _stored_keys(asked: Struct, stored: type[Struct], without: Container[str] = ()) -> dict[str, Any]:
    """The keys that `stored` declares, and under `later` every other key that is not at its default."""
    values = {key: value for key, value in structs.asdict(asked).items() if key not in without}
    later = {
        flag_name(field.name) if field.name in FLAGS else field.name: values[field.name]
        for field in structs.fields(asked)
        if field.name in values and field.name not in stored.__struct_fields__
        if values[field.name] != (field.default if field.default_factory is NODEFAULT else field.default_factory())
    }
    return {key: value for key, value in values.items() if key in stored.__struct_fields__} | {"later": later}

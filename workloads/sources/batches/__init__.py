"""Batches of texts to embed, or to rank against a query."""

from workloads.definition import BatchData, FileData, Part
from workloads.errors import WorkloadError
from workloads.sources.batches.generated import open_generated
from workloads.sources.batches.own import open_own
from workloads.workload import OpenOptions, Workload


def open_batches(part: Part, options: OpenOptions, name: str) -> Workload:
    if isinstance(part, FileData):
        return open_own(part, options)
    if not isinstance(part, BatchData):
        raise WorkloadError(
            f"Data {name} asks for replies, and --api {options.task} generates none. "
            "Give --data input=128:batch=16, or a file of texts."
        )
    try:
        return open_generated(part, options)
    except WorkloadError as error:
        raise WorkloadError(f"Data {name}: {error}") from None

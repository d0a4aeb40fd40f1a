"""A job's state in Slurm, in words."""

from harness.backends.slurm.commands import Listed

TRIED_AGAIN = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
_REASONS = {
    "Resources": "what it asks for is in use",
    "Priority": "other jobs come first",
    "BeginTime": "its time has not come",
    "Dependency": "another job must end first",
    "JobHeldUser": "`scontrol release` lets it go on",
    "JobHeldAdmin": "an administrator holds it",
    "PartitionTimeLimit": "its --time is over the partition's limit, so it will not start",
    "PartitionNodeLimit": "the partition cannot give that many nodes",
    "PartitionConfig": "the partition cannot give what it asks for",
}
_ENDINGS = {
    "TIMEOUT": "reached its time limit. Go on with --resume; --slurm '--time=...' gives it longer",
    "OUT_OF_MEMORY": "ran out of memory. Ask for more, as in --slurm '--mem=128G', and go on with --resume",
    "CANCELLED": "was cancelled. Go on with --resume",
    "PREEMPTED": "was preempted. Go on with --resume",
    "FAILED": "failed before it could say why. The nodes must see --out, this folder and this Python at the same paths",
}


def describe(job: Listed) -> str:
    if job.state == "PENDING":
        why = "" if job.reason in ("", "None") else f" for {job.reason}"
        why += f" ({_REASONS[job.reason]})" if job.reason in _REASONS else ""
        when = f"; Slurm expects to start it at {job.start}" if job.start[:1].isdigit() else ""
        return f"Slurm job {job.id} is waiting{why}{when}."
    return f"Slurm job {job.id} is {job.state.lower()}{f' on {job.nodes}' if job.nodes else ''}."


def describe_end(job: Listed) -> str:
    how = _ENDINGS.get(job.state, "ended before its work was done. Go on with --resume")
    return f"Slurm job {job.id} ({job.state or 'no longer listed'}) {how}."

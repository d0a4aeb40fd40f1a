"""A PyTorch profiler trace of the first steps."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import profiler

from engines.llmeng.batch import Batch, Constraints, Executor, Sampled

TRACED_STEPS = 200


class _Traced:
    def __init__(self, executor: Executor, path: str) -> None:
        self.overlaps = executor.overlaps
        self._executor = executor
        self._path = path
        self._profile = profiler.profile()
        self._steps = 0
        self._tracing = False

    def launch(self, batch: Batch) -> Callable[[], Sampled]:
        self._steps += 1
        if self._steps == 1:
            self._profile.start()
            self._tracing = True
        elif self._steps > TRACED_STEPS:
            self.save()
        with profiler.record_function(f"step: {len(batch)} sequences, {sum(len(c.tokens) for c in batch)} tokens"):
            return self._executor.launch(batch)

    def constrain(self, constraints: Constraints) -> None:
        with profiler.record_function("constrain"):
            self._executor.constrain(constraints)

    def save(self) -> None:
        if self._tracing:
            self._tracing = False
            self._profile.stop()
            self._profile.export_chrome_trace(self._path)
            print(f"llmeng: wrote {self._path}; open it in Perfetto", file=sys.stderr)


@contextmanager
def profiled(executor: Executor, path: str | None) -> Iterator[Executor]:
    """The trace is written after TRACED_STEPS steps, or on leaving if there were fewer."""
    if path is None:
        yield executor
        return
    traced = _Traced(executor, path)
    try:
        yield traced
    finally:
        traced.save()

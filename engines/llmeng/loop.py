"""The step loop's process: receive, schedule, execute, update, send."""

import contextlib
import gc
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from engines.llmeng.batch import Executor, Sampled
from engines.llmeng.messages import (
    Abort,
    CacheReset,
    Command,
    Generate,
    Ready,
    Refused,
    Report,
    ResetCache,
    Start,
    Stats,
    Step,
    Token,
    Unframer,
    frame,
)
from engines.llmeng.parallel.peers import leave
from engines.llmeng.scheduling.blocks import BlockPool
from engines.llmeng.scheduling.grammars import Grammars
from engines.llmeng.scheduling.scheduler import Owner, Scheduler
from engines.llmeng.settings import Settings, StartError
from engines.llmeng.speculation.draft import DraftCache, DraftModel
from engines.llmeng.speculation.ngram import Ngrams
from engines.llmeng.speculation.payoff import Payoff
from engines.llmeng.speculation.proposer import Proposer
from engines.llmeng.speculation.speculator import Speculator
from engines.llmeng.speculation.ssd.client import DraftDied, DraftProcess, SeparateDraft
from engines.llmeng.speculation.ssd.messages import Ask, Guesses


class Engine:
    """A scheduler and an executor, with at most one batch in flight between steps."""

    def __init__(self, scheduler: Scheduler, executor: Executor, speculator: Speculator | None = None) -> None:
        self.scheduler = scheduler
        self._executor = executor
        self._speculator = speculator
        self._in_flight: tuple[list[Owner], Callable[[], Sampled]] | None = None

    @property
    def idle(self) -> bool:
        return self._in_flight is None and self.scheduler.idle

    def stats(self) -> Stats:
        stats = self.scheduler.stats()
        if self._speculator:
            stats.draft_rounds, stats.prepared_rounds = self._speculator.rounds, self._speculator.prepared
        return stats

    def step(self) -> list[Token]:
        """The forward pass starts at once. While it runs, the last batch's tokens arrive and give its constraints."""
        speculator = self._speculator
        batch, owners = self.scheduler.schedule()
        if not batch:
            return self._collect()
        guesses = speculator.guess(batch, owners) if speculator else dict[int, list[int]]
        wait = self._executor.launch(batch)
        tokens = self._collect()
        if any(chunk.constrained for chunk in batch):
            self._executor.constrain(self.scheduler.constraints(batch, owners, guesses()))
        self._in_flight = owners, wait
        if not self._executor.overlaps or (speculator and speculator.needs_tokens):
            tokens += self._collect()
        return tokens

    def _collect(self) -> list[Token]:
        if self._in_flight is None:
            return []
        (owners, wait), self._in_flight = self._in_flight, None
        sampled = wait()
        if self._speculator:
            self._speculator.finished(sampled)
        return self.scheduler.update(owners, sampled)


class Channel:
    """The loop's end of the socket pair. It raises ConnectionError once the HTTP process has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._unframer = Unframer(Command)

    def receive(self, *, wait: bool) -> list[Command]:
        commands: list[Command] = []
        while select.select([self._socket], [], [], None if wait and not commands else 0)[0]:
            if not (data := self._socket.recv(1 << 16)):
                raise ConnectionError
            commands += self._unframer.feed(data)
        return commands

    def send(self, report: Report) -> None:
        self._socket.sendall(frame(report))


def make_engine(
    settings: Settings,
    pool: BlockPool,
    executor: Executor,
    draft: Executor | Callable[[Ask], Guesses] | None = None,
    *,
    grammars: Grammars | None = None,
    always_guess: bool = False,
) -> Engine:
    """`draft` runs a draft model here, or asks one in its own process."""
    scheduler = Scheduler(settings, pool, grammars)
    if not settings.draft_tokens:
        return Engine(scheduler, executor)
    cache = DraftCache(pool.block_size, settings.max_batch_tokens)
    proposer: Proposer = (
        Ngrams() if draft is None else SeparateDraft(draft, cache) if callable(draft) else DraftModel(draft, cache)
    )
    payoff = None if always_guess or settings.forced_acceptance is not None else Payoff()
    return Engine(scheduler, executor, Speculator(settings, scheduler, proposer, payoff))


def run(engine: Engine, channel: Channel) -> None:
    scheduler = engine.scheduler
    while True:
        for command in channel.receive(wait=engine.idle):
            match command:
                case Generate():
                    scheduler.add(command)
                case Abort():
                    scheduler.abort(command.request)
                case ResetCache():
                    channel.send(CacheReset(scheduler.reset_prefix_cache()))
        channel.send(Step(engine.step(), engine.stats()))


def main(channel: Channel) -> None:
    (start,) = channel.receive(wait=True)
    assert isinstance(start, Start)
    process = DraftProcess() if start.settings.draft_is_separate else None
    try:
        from engines.llmeng.loading.runners import load_runners
        from engines.llmeng.model.profiling import profiled
        from engines.llmeng.parallel.leader import Followers, Leader

        followers = Followers(start, channel.send) if start.settings.tensor_parallel > 1 else None
        settings, runners = load_runners(start.settings, start.config, Path(start.folder))
        cache = runners[0].cache
        blocks = process.load(settings, start.config, cache.blocks) if process else cache.blocks
    except ModuleNotFoundError as error:
        channel.send(Refused(f"{error.name} is not installed; in the checkout, run: pip install '.[llmeng]'"))
        return
    except (StartError, DraftDied) as error:
        channel.send(Refused(str(error)))
        return
    if process:  # Its death ends the engine even while that is idle, so that /health tells.
        watcher = threading.Thread(target=lambda: leave(process.cause_of_death()), daemon=True)
        watcher.start()
    pool = BlockPool(blocks, cache.block_size)
    target, *drafts = (Leader(each, followers, model) if followers else each for model, each in enumerate(runners))
    grammars = Grammars(Path(start.folder), start.config)
    gc.freeze()  # A full collection that walks torch's objects would stall every stream.
    with profiled(target, settings.profile) as executor:
        channel.send(Ready(settings, pool.count * pool.block_size))
        draft = process.ask if process else next(iter(drafts), None)
        try:
            run(make_engine(settings, pool, executor, draft, grammars=grammars), channel)
        except DraftDied:
            watcher.join()


if __name__ == "__main__":
    # A signal sent to the whole group is the HTTP process's to handle. It ends this one by closing the socket.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        main(Channel(socket.socket(fileno=int(sys.argv[1]))))

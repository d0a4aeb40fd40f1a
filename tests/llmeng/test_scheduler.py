"""The scheduler, over an executor whose "model" is a hash of all that a sequence's blocks hold."""

import random

import pytest

from engines.llmeng.batch import PENDING, Sampled
from engines.llmeng.loop import Engine
from engines.llmeng.messages import Command, Generate, Logprobs, Sampling, Unframer, frame
from engines.llmeng.scheduling.admission import OLDEST_EVERY, WaitingLine
from engines.llmeng.scheduling.blocks import BlockPool
from engines.llmeng.scheduling.scheduler import Scheduler
from engines.llmeng.settings import POLICIES, Settings

BLOCK = 4


def next_token(context, banned=()):
    token = hash(tuple(context)) % 12
    return token + 1 if token in banned else token


def alone(request):
    tokens = []
    while len(tokens) < request.max_tokens and not (tokens and tokens[-1] in request.stop_ids):
        banned = request.stop_ids if len(tokens) < request.min_tokens else ()
        tokens.append(next_token(request.prompt + tokens, banned))
    return tokens


class HashingExecutor:
    """A wrong block, slot or seat changes its output. As in the megakernel, lone tokens miss each other's writes."""

    def __init__(self, settings, overlaps):
        self.settings, self.overlaps = settings, overlaps
        self.slots, self.seats, self.batches, self.sample = {}, {}, [], None

    def launch(self, batch):
        sizes = [len(chunk.tokens) for chunk in batch]
        assert sum(sizes) <= self.settings.max_batch_tokens
        assert len({chunk.seat for chunk in batch}) == len(batch) <= self.settings.max_running
        assert sizes == sorted(sizes, key=lambda size: size > 1)
        self.batches.append(sizes)

        def slot(chunk, position):
            return chunk.blocks[position // BLOCK], position % BLOCK

        before = dict(self.slots)
        news = [[self.seats[chunk.seat] if token == PENDING else token for token in chunk.tokens] for chunk in batch]
        for chunk, new in zip(batch, news, strict=True):
            self.slots |= {slot(chunk, at): token for at, token in enumerate(new, chunk.start)}
        visible = before if max(sizes) == 1 else self.slots
        sampled = Sampled([], {}, {})
        contexts = [[visible[slot(c, at)] for at in range(c.start)] + new for c, new in zip(batch, news, strict=True)]

        def sample(banned):
            for index, (chunk, context) in enumerate(zip(batch, contexts, strict=True)):
                self.seats[chunk.seat] = next_token(context, banned.get(index, ()))
                sampled.tokens.append(self.seats[chunk.seat])
                sampled.target_logprobs[index] = [Logprobs(target, []) for target in chunk.targets]

        self.sample = sample
        if not any(chunk.constrained for chunk in batch):
            sample({})
        return lambda: sampled

    def constrain(self, constraints):
        self.sample({each.row: each.bias for each in constraints.rows})


def make_engine(blocks=50, overlaps=True, **changes):
    settings = Settings(model="", **{"max_running": 4, "max_batch_tokens": 16} | changes)
    executor = HashingExecutor(settings, overlaps)
    return Engine(Scheduler(settings, BlockPool(blocks, BLOCK)), executor), executor


def drain(engine):
    tokens = []
    while not engine.idle:
        tokens += engine.step()
    return tokens


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_every_request_gets_what_it_would_get_alone(policy, overlaps):
    preemptions = hits = 0
    for seed in range(60):
        draw = random.Random(seed)
        chunked = draw.random() < 0.8
        engine, _ = make_engine(
            draw.choice([12, 16, 60]),
            overlaps,
            policy=policy,
            max_running=draw.choice([1, 3, 7]),
            max_batch_tokens=draw.choice([7, 9, 64]) if chunked else 48,
            chunked_prefill=chunked,
            prefix_cache=draw.random() < 0.8,
        )
        stem = draw.choices(range(12), k=20)
        requests, outputs, aborted = [], {}, set()
        for _ in range(5000):
            while len(requests) < 25 and draw.random() < 0.4:
                prompt = stem[: draw.randint(1, 20)] + draw.choices(range(12), k=draw.choice([0, 0, 1, 8]))
                limit, stops, scored = draw.randint(1, 20), draw.choice([(), (3,)]), draw.random() < 0.2
                requests.append(
                    Generate(len(requests), prompt, limit, Sampling(), draw.randint(0, limit), stops, scored)
                )
                engine.scheduler.add(requests[-1])
            if requests and draw.random() < 0.04:
                aborted.add(victim := draw.randrange(len(requests)))
                engine.scheduler.abort(victim)
            for token in engine.step():
                outputs.setdefault(token.request, []).append(token)
            if len(requests) == 25 and engine.idle:
                break
        assert engine.idle
        for request in requests:
            tokens, expected = outputs.get(request.request, []), alone(request)
            assert [token.id for token in tokens] == expected[: len(tokens) if request.request in aborted else None]
            if request.request not in aborted:
                assert [bool(token.finish_reason) for token in tokens] == [False] * (len(tokens) - 1) + [True]
            if tokens and request.score_prompt:
                assert [each.chosen for each in tokens[0].prompt_logprobs] == request.prompt[1:]
        stats = engine.scheduler.stats()
        assert (stats.running, stats.waiting, stats.cache_usage) == (0, 0, 0)
        preemptions, hits = preemptions + stats.preemptions, hits + stats.prefix_hits
    assert preemptions > 20
    assert hits > 1000


def test_a_block_finished_by_a_lone_token_is_not_shared_within_that_step():
    engine, _ = make_engine(max_batch_tokens=7)
    first, second = Generate(0, list(range(8)), 1), Generate(1, list(range(9)), 1)
    engine.scheduler.add(first)
    engine.scheduler.add(second)
    assert [token.id for token in drain(engine)] == alone(first) + alone(second)


@pytest.mark.parametrize(("chunked", "batches"), [(True, [[10, 6], [4]]), (False, [[10], [10]])])
def test_chunked_prefill_fills_the_budget(chunked, batches):
    engine, executor = make_engine(chunked_prefill=chunked)
    for index in range(2):
        engine.scheduler.add(Generate(index, [index] * 10, 1))
    drain(engine)
    assert executor.batches == batches


@pytest.mark.parametrize(
    ("prompts", "batches"),
    [
        ([3000, 2500, 100], [[3000], [2500], [100]]),
        ([900] * 4, [[900] * 3, [900]]),
        ([2700] * 6, [[2700, 2700, 2700, 92], [2608, 2700, 2700]]),
    ],
)
def test_long_prompts_share_a_step_only_in_a_backlog(prompts, batches):
    engine, executor = make_engine(blocks=40_000 // BLOCK, max_batch_tokens=8192, max_running=8, prefix_cache=False)
    for index in range(3):  # a backlog, whose last step is under way when the prompts arrive
        engine.scheduler.add(Generate(10 + index, [index] * 4096, 1))
    engine.step(), engine.step()
    for index, length in enumerate(prompts):
        engine.scheduler.add(Generate(index, [index] * length, 1))
    drain(engine)
    assert executor.batches == [[4096, 4096], [4096], *batches]


def test_prefix_cache_counts_whole_blocks_and_can_be_reset():
    engine, _ = make_engine()

    def cached(request, prompt):
        engine.scheduler.add(Generate(request, prompt, 2))
        return drain(engine)[0].cached_tokens

    assert [cached(0, [1] * 12), cached(1, [1] * 12), cached(2, [1] * 13), cached(3, [2] + [1] * 12)] == [0, 8, 12, 0]
    engine.scheduler.add(Generate(4, [5], 9))
    engine.step()
    assert not engine.scheduler.reset_prefix_cache()
    drain(engine)
    assert engine.scheduler.reset_prefix_cache()
    assert cached(5, [1] * 12) == 0


@pytest.mark.parametrize(("policy", "order"), [("fifo", [0, 1, 2]), ("spf", [2, 0, 1]), ("ljf", [2, 1, 0])])
def test_policies_order_the_line(policy, order):
    line = WaitingLine(policy)
    for index, (prompt, output) in enumerate([(5, 1), (9, 1), (2, 50)]):
        line.add(Generate(index, [0] * prompt, output))
    assert [line.pop().request for _ in order] == order


@pytest.mark.parametrize(("policy", "shunned", "favoured"), [("spf", 99, 1), ("ljf", 1, 99), ("random", 1, 1)])
def test_no_policy_starves_a_request(policy, shunned, favoured):
    line = WaitingLine(policy)
    for index in range(3):
        line.add(Generate(index, [0] * shunned, 1))
    admitted = []
    for turn in range(3 * OLDEST_EVERY):
        for index in range(20):
            line.add(Generate(100 * (turn + 1) + index, [0] * favoured, 1))
        admitted.append(line.pop().request)
    assert set(admitted) >= {0, 1, 2}
    assert admitted != sorted(admitted)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_messages_survive_any_split(size):
    messages = [Generate(1, [1, 2], 3, Sampling(0.5, logprobs=2), stop_ids=(4,)), Generate(2, [9] * 50, 1)]
    data, unframer = b"".join(map(frame, messages)), Unframer(Command)
    assert [each for at in range(0, len(data), size) for each in unframer.feed(data[at : at + size])] == messages

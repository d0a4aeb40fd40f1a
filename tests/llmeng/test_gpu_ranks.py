"""Two ranks that share a GPU against one rank, and the parts of the all-reduce that need a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch
from torch import distributed

from engines.llmeng.parallel import choice
from engines.llmeng.parallel.peer_memory import PROGRAMS, PeerMemory
from engines.llmeng.settings import Settings
from tests.llmeng.ranks import CASES, accepted_share, cluster, errors_against_one_rank, save

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

# A few times what one rank on a CPU is off by in the same types. Unrelated logits would be off by about 1.
ROUNDING = dict(zip(CASES, (0.04, 0.25, 0.08), strict=True))


@pytest.mark.timeout(140)
def test_two_ranks_on_one_gpu_match_one_rank(tmp_path, generate):
    """The servers start together, as most of their time goes to compiling."""

    def check(case, folder):
        _, kv_cache, speculative = CASES[case]
        flags = ["--share-gpu", "--max-batch-tokens", 48, "--max-running", 3, "--no-prefix-cache"]
        flags += ["--kv-cache", kv_cache, "--speculative", speculative.format(folder)]
        with cluster(folder, 1, *flags, seconds=110) as (url, _):
            settings = requests.get(url + "/version").json()["settings"]
            assert (settings["device"], settings["eager"], settings["all_reduce"]) == ("cuda", False, "peer")
            assert set(settings["all_reduce_us"]) == {"gloo", "peer"}
            error = errors_against_one_rank(url, folder, kv_cache, generate, 12).median()
            print(f"{case}: the median logprob is off by {error:.4f}")
            assert error < ROUNDING[case]
            assert "draft" not in case or accepted_share(url) > 0.6

    with ThreadPoolExecutor() as pool:
        checks = {
            case: pool.submit(check, case, save(CASES[case][0], tmp_path / str(n))) for n, case in enumerate(CASES)
        }
    assert {case: each.exception() for case, each in checks.items()} == dict.fromkeys(CASES)


def test_a_wait_for_a_rank_that_never_comes_ends_and_is_told_to_all():
    boxes = torch.zeros(2, 2, 200, 4096, dtype=torch.bfloat16, device="cuda")
    flags = torch.zeros(2, 2 * PROGRAMS + 1, dtype=torch.int32, device="cuda")
    first, second = (PeerMemory(rank, list(boxes), list(flags)) for rank in (0, 1))
    parts = torch.randn(2, 200, 4096, device="cuda").bfloat16()
    first.starting, second.starting, first.patience = False, False, 1000
    first.sum(parts[0])
    assert (first.late.item(), second.late.item()) == (1, 1)
    assert torch.equal(second.sum(parts[1]), parts.float().sum(0).bfloat16())  # The first has left its part.


def test_auto_times_both_in_graphs(make_config, monkeypatch):
    """In a group of one, since NCCL refuses ranks that share a GPU."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        asked = Settings(model="", device="cuda", dtype="bfloat16")
        settings, peers = choice.choose_all_reduce(asked, [make_config(hidden=4096)])
        times = settings.all_reduce_us
        assert {name: tuple(each) for name, each in times.items()} == {"nccl": choice.SIZES, "peer": choice.SIZES}
        assert settings.peer_tokens == choice.faster_up_to(times["peer"], times["nccl"])
        assert settings.all_reduce == ("peer" if peers else "nccl")
    finally:
        distributed.destroy_process_group()

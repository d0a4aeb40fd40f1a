"""Causes each bottleneck on purpose in a real engine, applies the printed remedy, and measures again.

    python benchmarks/bottlenecks.py llmeng
    python benchmarks/bottlenecks.py llamacpp --cases batch_cap,prefill,underloaded -- --set gguf=FILE.gguf
    python benchmarks/bottlenecks.py llmeng --gpu -- --model Qwen/Qwen3-8B

Flags after `--` go to `harness run`. It prints the rows of the table in docs/bottlenecks.md, and exits with status 1 if
a code is not the one that was caused, or a remedy did not improve its figure by a tenth in every turn.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from harness.host.machine import host_memory
from reports.loading import load_results
from reports.results import HIGHER_IS_BETTER, CellResult, metric
from reports.text.formatting import number

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_MODEL_BYTES, TOKEN_BYTES = 538_100_000, 46_080  # in float32
BATCH = "--rate-type throughput --requests 8 --warmup 1"
FIGURES = {"output_tokens_per_s": "Output tokens/s", "ttft_ms.p50": "Median TTFT, ms"}


class Case(NamedTuple):
    flags: str
    figure: str = "output_tokens_per_s"


class Turn(NamedTuple):
    before: CellResult
    after: CellResult


def cpu_cases(engine: str) -> dict[str, Case]:
    fraction = (CPU_MODEL_BYTES + 200 * TOKEN_BYTES) / host_memory()
    small_cache = Case(f"--data in_out_16_32 {BATCH} --set max_context=128 --set memory_fraction={fraction:.6f}")
    if engine == "vllm":  # a block holds a whole request, so they wait for their first token and are not preempted
        blocks = "--set max_context=128 --set 'args=--num-gpu-blocks-override 3'"
        small_cache = Case(f"--data in_out_8_16 {BATCH} {blocks}", "ttft_ms.p50")
    shared = "--data in_out_208_4:prefix=192 --rate-type synchronous --requests 4 --warmup 1"
    one_prefix = "--data in_out_48_24:prefix=32 --rate-type concurrency --concurrency 8 --requests 24 --warmup 1"
    return {
        "uneven_replicas": Case(
            f"{one_prefix} --set replicas=2 --set router=cache_aware --set max_running=4", "ttft_ms.p50"
        ),
        "kv_cache_full": small_cache,
        "batch_cap": Case(f"--data in_out_8_16 {BATCH} --set max_running=2", "ttft_ms.p50"),
        "prefill": Case(f"{shared} --set prefix_cache=false", "ttft_ms.p50"),
        "underloaded": Case("--data in_out_8_2 --rate-type constant --rate 0.4 --requests 6 --warmup 1"),
    }


GPU_CASES = {
    "memory_bandwidth": Case("--data in_out_128_256 --rate-type synchronous --requests 2 --warmup 1"),
    "compute": Case("--data in_out_8000_2 --rate-type throughput --requests 12 --warmup 1"),
    "host": Case("--data in_out_32_256 --rate-type synchronous --requests 3 --warmup 1 --set eager=true"),
}


def measure(words: list[str], out: Path) -> CellResult:
    command = [sys.executable, "-m", "harness", "run", *words, "--repeats", "1", "--out", str(out)]
    subprocess.run(command, check=True, stdout=sys.stderr)
    (cell,) = load_results(out).cells
    return cell


def with_remedy(words: list[str], remedy: str) -> list[str]:
    """A setting for one engine overrides that for all. Any other flag takes its namesake's place."""
    flags = shlex.split(remedy)
    replaced = set(flags[::2]) - {"--set"}
    kept = (pair for pair in zip(words[::2], words[1::2], strict=True) if pair[0] not in replaced)
    return [*(word for pair in kept for word in pair), *flags]


def table_row(code: str, remedy: str, figure: str, turns: list[Turn]) -> str:
    before, after = ([turn[side] for turn in turns] for side in (0, 1))
    medians = " to ".join(number(median(value_of(cell, figure) for cell in side)) for side in (before, after))
    gains = ", ".join(f"{gain(turn, figure):.1f}x" for turn in turns)
    then = ", ".join(dict.fromkeys(f"`{cell.bottleneck.code}`" if cell.bottleneck else "null" for cell in after))
    return f"| `{code}` | {before[0].label} | {remedy} | {FIGURES[figure]} | {medians} | {gains} | {then} |"


def value_of(cell: CellResult, figure: str) -> float:
    return metric(cell.metrics, figure) or float("nan")


def gain(turn: Turn, figure: str) -> float:
    ratio = value_of(turn.after, figure) / value_of(turn.before, figure)
    return ratio if figure in HIGHER_IS_BETTER else 1 / ratio


def remedy_for(code: str, cell: CellResult) -> str | None:
    """The flags that the cell's bottleneck offers, if it is the one that was caused."""
    found = cell.bottleneck
    if found and found.code == code and (flags := re.search(r"`(--.*?)`", found.remedy)):
        return flags[1]
    print(f"| `{code}` | {cell.label} | NOT SHOWN: {found} |", flush=True)
    return None


def prove(code: str, case: Case, common: list[str], out: Path, count: int) -> bool:
    """The two sides of a turn get the same requests, and swap places from turn to turn."""
    words, remedy, turns = shlex.split(case.flags), "", []
    for index in range(count):
        same = [*common, "--seed", str(index + 1)]
        after = measure([*same, *with_remedy(words, remedy)], out / "after") if index % 2 else None
        before = measure([*same, *words], out / "before")
        if not (offered := remedy_for(code, before)):
            return False
        remedy = remedy or offered
        after = after or measure([*same, *with_remedy(words, remedy)], out / "after")
        turns.append(Turn(before, after))
    print(table_row(code, f"`{remedy}`", case.figure, turns), flush=True)
    return all(gain(turn, case.figure) > 1.1 for turn in turns)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine")
    parser.add_argument("--gpu", action="store_true", help="the cases that need a GPU, with dummy weights")
    parser.add_argument("--cases", help="codes, with commas between them")
    parser.add_argument("--turns", type=int, default=1, help="how often each side is measured, on fresh servers")
    parser.add_argument("--out", type=Path, default=Path("results/bottlenecks"))
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    asked = parser.parse_args(own)
    cases = GPU_CASES if asked.gpu else cpu_cases(asked.engine)
    site = "--set dummy_weights=true --set max_context=8192" if asked.gpu else f"--model {CPU_MODEL} --gpus none"
    common = ["--engine", asked.engine, *site.split(), *sys.argv[len(own) + 2 :]]
    codes = asked.cases.split(",") if asked.cases else list(cases)
    if unknown := set(codes) - set(cases):
        parser.error(f"no case {unknown.pop()}; there are {', '.join(cases)}")
    proven = [prove(code, cases[code], common, asked.out / asked.engine / code, asked.turns) for code in codes]
    return 0 if all(proven) else 1


if __name__ == "__main__":
    sys.exit(main())

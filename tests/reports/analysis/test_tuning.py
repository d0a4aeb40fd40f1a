"""`tuning` in the results, from made-up stores."""

import math
import random
import shutil

import pytest
from msgspec.structs import replace
from pytest import approx

from reports.analysis.cells import analyse
from reports.analysis.merge import merge
from reports.analysis.tuning import estimate_gain
from reports.export.markdown import markdown_files
from reports.page import render
from reports.store import run_folder, study_folder
from reports.store.records import Failure
from reports.store.study_folder import Attempt, Step, StudyRecord

SUITE = {"loads": [{"rate_type": "synchronous", "data": ["in_out_100_10", "other"]}]}
RIGHT = [" Paris.", " four, five", "return n", " oxygen.", " Wednesday", " there lived"]
FAILS = "out of memory"


@pytest.fixture
def tuned(make):
    """Stores a search of these steps, whose last is the winner, and then the second measurement."""

    def store(steps, second, objective="output_tokens_per_s", suite=SUITE, **run):
        folder = make.folder(second, suite=suite, **run)
        terms = {"objective": objective, "budget": 12}
        study_folder.create_study(
            folder.parents[1], StudyRecord(kind="tune", run=run_folder.read_run(folder), terms=terms)
        )
        for index, trials in enumerate(steps):
            attempt = Attempt(label="a", model="m", point=(index,), settings={"size": f"<i>{index}"} if index else {})
            step = run_folder.write_run(study_folder.step_folder(folder, index + 1), make.run(suite=suite, **run))
            study_folder.write_step(step, Step(choice=attempt))
            run_folder.begin_attempt(step)
            if trials == FAILS:
                run_folder.write_failure(step, Failure(label="a", model="m", repeat=0, message=FAILS))
            for header, rows in [] if trials == FAILS else trials:
                run_folder.write_trial(step, header, make.records(rows))
            run_folder.finish_attempt(step)
        study_folder.write_conclusion(folder, [attempt])
        return analyse(folder)

    return store


def again(make, speeds, defaults=(1, 1.01, 0.99), **changes):
    return make.paced("a", defaults) + make.paced("a-tuned", speeds, **changes)


def test_the_winners_command_leaves_out_what_only_measuring_needs(make, tuned):
    command = "VLLM_NO_USAGE_STATS=1 VLLM_SERVER_DEV_MODE=1 vllm serve m"
    second = [
        (replace(trial, server=replace(trial.server, command=command)), rows)
        for trial, rows in again(make, [1.3, 1.31, 1.29])
    ]
    [tuning] = tuned([make.paced("a", [1]), make.paced("a", [3])], second).tuning
    assert tuning.command == "VLLM_NO_USAGE_STATS=1 vllm serve m"


def test_the_gain_comes_from_the_second_measurement_alone(make, tuned):
    steps = [make.paced("a", [1]), make.paced("a", [3])]
    [lucky] = tuned(steps, again(make, [1.02, 0.98, 1.01])).tuning
    assert lucky.tried[1].ratio == approx(3) and lucky.gain.ratio == approx(1, abs=0.01) and not lucky.confirmed
    [real] = tuned(steps, again(make, [1.3, 1.31, 1.29]), objective="e2e_ms.p50").tuning
    assert real.confirmed and 1.2 < real.gain.low < real.gain.ratio == approx(1.3, abs=0.01)
    assert [each.value for each in real.tried] == approx([190, 190 / 3])


def test_several_cells_count_by_the_geometric_mean(make, tuned):
    steps = [make.paced("a", [first]) + make.paced("a", [other], data="other") for first, other in ((1, 10), (4, 10))]
    assert tuned(steps, []).tuning[0].tried[1].ratio == approx(2)


def test_failures_are_results(make, tuned):
    answers = [{"answers": given} for given in (RIGHT, ["!!!"] * 6, [*RIGHT[:5], " a dragon"])]
    broken = [(make.trial(rate_type="synchronous"), [make.row(), make.lost(1)])]
    steps = [make.paced("a", [speed], server=each) for speed, each in zip((1, 9, 2), answers, strict=True)]
    [tuning] = tuned(
        [steps[0], FAILS, broken, steps[1], make.paced("a", [0.1]), steps[2]], [], slo="ttft.p99<200ms"
    ).tuning
    outcomes = ["measured", "did_not_start", "invalid", "invalid", "missed_slo", "measured"]
    assert [each.outcome for each in tuning.tried] == outcomes
    assert tuning.tried[1].note == FAILS and tuning.tried[3].note.startswith("different_answers")
    assert "greedy answers differ" in tuning.tried[5].note


def test_a_winner_that_misses_the_slo_or_answers_wrongly_when_measured_again_is_not_confirmed(make, tuned):
    steps = [make.paced("a", [1]), make.paced("a", [3])]
    [missed] = tuned(steps, again(make, [2, 2, 2]), slo="ttft.p99<40ms").tuning
    assert (missed.gain, missed.confirmed) == (None, False) and "missed the SLO" in missed.note
    second = make.paced("a", [1, 1], server={"answers": RIGHT}) + make.paced(
        "a-tuned", [2, 2], server={"answers": ["!"] * 6}
    )
    [wrong] = tuned(steps, second).tuning
    assert not wrong.confirmed and "different_answers" in wrong.note


def test_defaults_without_any_goodput_give_a_gain_that_is_a_lower_bound(make, tuned):
    steps = [make.paced("a", [1]), make.paced("a", [2])]
    [tuning] = tuned(steps, again(make, [2, 2.01, 1.99]), objective="goodput_per_s", slo="ttft.p99<80ms").tuning
    assert (tuning.tried[0].value, tuning.tried[0].outcome) == (0, "missed_slo")
    assert tuning.confirmed and tuning.gain.ratio == approx(10, rel=0.01) and "true gain is higher" in tuning.note


@pytest.mark.parametrize(("met", "missed", "confirmed"), [(5, 6, False), (8, 10, True)])
def test_a_capacity_is_a_gain_only_beyond_its_bracket(make, tuned, met, missed, confirmed):
    def search(label, met, missed, repeats=1):
        return [
            (make.trial(label, repeat, rate=rate, search="capacity"), make.steady(40, 1 / rate, ttft=ttft))
            for repeat in range(repeats)
            for rate, ttft in ((met, 0.1), (missed, 0.3))
        ]

    second = search("a", 4, 5, 3) + search("a-tuned", met, missed, 3)
    [tuning] = tuned([search("a", 4, 5), search("a", met, missed)], second, "capacity", slo="ttft.p99<200ms").tuning
    assert [each.value for each in tuning.tried] == approx([4, met])
    assert (tuning.gain.ratio, tuning.gain.low, tuning.confirmed) == (approx(met / 4), approx(met / 5), confirmed)


def test_what_got_worse_is_said_in_every_report(make, tuned):
    load = {"rate_type": "synchronous", "concurrency": 1}
    late = [(make.trial("a-tuned", n, **load), make.steady(5, 0.15, ttft=0.13, gap=0.001)) for n in range(3)]
    results = tuned([make.paced("a", [1]), make.paced("a", [3])], make.paced("a", [1, 1.01, 0.99]) + late)
    [tuning] = results.tuning
    assert tuning.confirmed and {(each.metric, each.clear) for each in tuning.worse} == {
        ("ttft_ms.p50", True),
        ("ttft_ms.p99", True),
    }
    for text in (render(merge([results])), next(markdown_files(results))[1].decode()):
        assert "Median TTFT went from 100 to 130 ms" in text and "size=&lt;i&gt;1" in text and "<i>1" not in text


def test_a_report_with_its_records_keeps_the_tuning(make, tuned, tmp_path):
    results = tuned([make.paced("a", [1]), FAILS, make.paced("a", [3])], again(make, [2, 2.1, 1.9]))
    folder, copy = tmp_path / "out/runs" / results.run.id, tmp_path / "copy"
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("steps", "study.json", "conclusion.json"))
    assert not analyse(copy).tuning
    study_folder.copy_study(folder, copy)
    assert analyse(copy).tuning == results.tuning


def test_noise_alone_is_seldom_confirmed():
    noise = random.Random(1)
    gains = [estimate_gain([(noise.gauss(0, 0.05), noise.gauss(0, 0.05)) for _ in range(3)]) for _ in range(1000)]
    assert 5 < sum(gain.low > 1 for gain in gains) < 50
    assert estimate_gain([(math.log(2), 0)]).low is None

import pytest

from reports.results import Gain, Tried, Tuning
from reports.text.formatting import spelled_interval
from reports.text.tuning import describe_choice, describe_search, gain_figures


def test_a_command_that_named_no_model_is_tuned_on_none():
    tuning = Tuning(label="command", model="", objective="output_tokens_per_s", budget=2, tried=[], best={})
    assert describe_search(tuning).startswith("Tuning of command: Output")


@pytest.mark.parametrize(
    ("low", "high", "of_gain", "of_lead"),
    [
        (0.9964, 1.013, "0.996 to 1.013", "0.996 to 1.013"),
        (0.99996, 1.2, "0.99996 to 1.20000", "0.99996 to 1.20000"),
        (1.003, 1.2, "1.003 to 1.200", "1.00 to 1.20"),  # a confirmed gain, and too close for a lead
        (1.0, 1.2, "1.00 to 1.20", "1.00 to 1.20"),
        (0.9, 1.2, "0.90 to 1.20", "0.90 to 1.20"),
    ],
)
def test_an_interval_has_the_digits_that_bear_out_its_verdict(low, high, of_gain, of_lead):
    assert gain_figures(Gain(ratio=1.01, low=low, high=high))[1] == of_gain
    assert spelled_interval(low, high) == of_lead


@pytest.mark.parametrize(
    ("objective", "best", "named"),
    [
        ("output_tokens_per_s", {}, "x=3"),
        ("output_tokens_per_s", {"x": 1}, "x=3"),
        ("output_tokens_per_s", {"x": 3}, None),
        ("e2e_ms.p50", {"x": 3}, "x=1"),
        ("e2e_ms.p50", {"x": 1}, None),
    ],
)
def test_a_better_figure_than_the_chosen_one_is_explained_if_it_could_have_won(objective, best, named):
    tried = [
        Tried(settings={}, value=2, outcome="measured"),
        *(Tried(settings={"x": x}, value=x, outcome="measured") for x in (1, 3)),
        Tried(settings={"x": 9}, value=9, outcome="missed_slo"),
    ]
    text = describe_choice(Tuning(label="a", model="m", objective=objective, budget=4, tried=tried, best=best))
    assert f"that of {named}," in text if named else not text

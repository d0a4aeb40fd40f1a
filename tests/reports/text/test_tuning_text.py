from reports.results import Tuning
from reports.text.tuning import describe_search


def test_a_command_that_named_no_model_is_tuned_on_none():
    tuning = Tuning(label="command", model="", objective="output_tokens_per_s", budget=2, tried=[], best={})
    assert describe_search(tuning).startswith("Tuning of command: Output")

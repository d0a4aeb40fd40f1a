import msgspec
import pytest

from workloads.catalog import check_files
from workloads.definition import Definition, with_local_files
from workloads.errors import WorkloadError
from workloads.parse import parse_data

SPELLINGS = [
    ("in_out_8_4", {"input": 8, "output": 4}),
    ("in_out_8_4:prefix=2:groups=3", {"data": "in_out_8_4", "prefix": 2, "groups": 3}),
    ("input=5-9:output=4", {"input": {"min": 5, "max": 9}, "output": 4}),
    ("in_out_8_4:turns=2:think=0.5-2", {"input": 8, "output": 4, "turns": 2, "think": "0.5-2"}),
    ("d/a=b/c++.csv:column=My text:output=9", {"file": "d/a=b/c++.csv", "column": "My text", "output": 9}),
    ("in_out_8_4:weight=3+p.txt:weight=1:name=m", {"mix": [{"data": "in_out_8_4", "weight": 3}, "p.txt"], "name": "m"}),
]


@pytest.mark.parametrize(("text", "mapping"), SPELLINGS)
def test_a_value_and_a_mapping_say_the_same(text, mapping):
    spelled = parse_data(parse_data(mapping).text)
    assert len({(each.parts, each.weights) for each in (parse_data(text), parse_data(mapping), spelled)}) == 1
    assert spelled.name == parse_data(mapping).name


@pytest.mark.parametrize("written", [written for pair in SPELLINGS for written in pair])
def test_a_definition_travels_as_json_and_keeps_what_was_written(written):
    definition = parse_data(written)
    arrived = msgspec.json.decode(msgspec.json.encode(definition), type=Definition)
    assert (repr(arrived), hash(arrived)) == (repr(definition), hash(definition))
    assert msgspec.json.decode(arrived.written) == written


def test_names_leave_out_folders():
    assert parse_data("/data/p.csv:column=q").name == "p.csv:column=q"
    assert parse_data("/data/p.csv:name=support").name == "support"


def test_files_are_found_under_options_and_in_mixes():
    written = "hf://datasets/a/b/c.json:turns=1:weight=2+in_out_8_4:weight=1"
    moved = parse_data(written, lambda name: f"/x/{name[5:]}")
    assert moved.text == "/x/datasets/a/b/c.json:turns=1:weight=2+in_out_8_4:weight=1"
    assert parse_data("in_out_8_4", str.upper) == parse_data("in_out_8_4")
    fetched = with_local_files(parse_data(written), lambda name: "/cache/0a1b")
    assert (fetched.files, fetched.name, fetched.text) == (["/cache/0a1b"], moved.name, written)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("in_out_128", "neither a file nor a shape"),
        ("missing.csv", "missing.csv cannot be read"),
        (".", "folder"),
        ("", "must be a shape"),
        (7, "must be a shape"),
        ("in_out_0_4", "input must be a whole number from 1"),
        ("in_out_8_99999999999", "output must be a whole number"),
        ("in_out_8_4:prefx=2", "Did you mean 'prefix'"),
        ("in_out_8_4:input=9", "given twice"),
        ("in_out_8_4:prefix=8", "below 8"),
        ("in_out_8_4:groups=2", "prefix="),
        ("in_out_8_4:think=1", "turns"),
        ("in_out_8_4:weight=2", "mix"),
        ("input=9-5:output=1", "above its max"),
        ("input=nan:output=1", "whole number"),
        ({"input": True, "output": 1}, "whole number"),
        ({"input": [1, 2], "output": 1}, "a list"),
        ({"input": {"mean": 5, "stdev": 1}, "output": 1}, "both a min and a max"),
        ({"input": {"min": 1, "max": 9, "mean": 5}, "output": 1}, "stdev"),
        ({"output": 5}, "both input and output"),
        ({"mix": []}, "1 to 100"),
        ({"mix": [{"mix": ["in_out_8_4"]}]}, "another mix"),
        ({"mix": [{"data": "in_out_8_4", "weight": 0}]}, "weight must be"),
        ("t.csv:start=5:end=5", "after start"),
        ({"file": ["a", "b"]}, "one path"),
    ],
)
def test_a_bad_spec_is_explained(spec, message):
    with pytest.raises(WorkloadError, match=message):
        check_files(parse_data(spec))

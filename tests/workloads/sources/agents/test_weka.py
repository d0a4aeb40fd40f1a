import json

import pytest

from workloads.catalog import open_workload
from workloads.errors import WorkloadError
from workloads.parse import parse_data
from workloads.readers import json_stream
from workloads.request import PromptForm
from workloads.tokenizer.overhead import expected_overhead


def call(t, ids, tail=5, **more):
    return {"t": t, "type": "n", "in": 64 * len(ids) + tail, "out": 7, "hash_ids": ids, "api_time": 1.5, **more}


def trace(*requests, scope="local", **dump):
    return json.dumps({"requests": requests, "block_size": 64, "hash_id_scope": scope}, **dump)


@pytest.mark.parametrize("kind", ["ids", "text", "chat"])
def test_prompts_have_their_lengths_and_share_their_blocks(write, sent, any_tokenizer, server_ids, cache_hits, kind):
    lists = [[1, 2, 3], [1, 2, 3, 4, 5], [1, 2, 6], [9], [1, 2, 3, 4, 7], [1, 2, 6, 8], []]
    calls = [*(call(2 * t, ids, 40) for t, ids in enumerate(lists)), call(20, [1, 2], 0)]
    requests = sent(write("t.json", trace(*calls)), kind=kind, tokenizer=any_tokenizer)
    ids = [server_ids(any_tokenizer, request.prompt) for request in requests]
    assert list(map(len, ids)) == [r.input_tokens for r in requests] == [each["in"] for each in calls]
    assert [r.shared_tokens for r in requests] == [0, 192, 128, 0, 256, 192, 0, 128]
    template = PromptForm(kind, expected_overhead(any_tokenizer, kind)).overhead
    assert all(
        -template <= hit - r.shared_tokens <= template + 2 for hit, r in zip(cache_hits(ids), requests, strict=True)
    )


@pytest.mark.parametrize(("scope", "shared"), [("local", 0), ("global", 128)])
def test_the_files_of_a_folder_share_ids_only_if_they_are_global(write, sent, tmp_path, cache_hits, scope, shared):
    write("a.json", trace(call(0, [1, 2, 3]), scope=scope))
    write("b.json", trace(call(0, [1, 2, 4]), scope=scope))
    write("README.md", "Two traces")
    requests = sent(str(tmp_path), 5, warmup=1)
    assert [r.shared_tokens for r in requests] == [0, 0, shared, 0, shared]
    assert [hits // 64 * 64 for hits in cache_hits([r.prompt for r in requests])] == [0, 0, shared, 0, shared]


@pytest.mark.parametrize("since", [0, 10])
def test_subagents_overlap_whether_their_times_count_from_the_session_or_from_their_start(write, sent, since):
    agents = [{"t": 10, "type": "subagent", "requests": [call(since, [n]), call(since + 4, [n, 9])]} for n in (5, 6)]
    requests = sent(write("t.json", trace(call(0, [1]), *agents, call(20, [1, 2], think_time=18.5))))
    assert [(r.after, r.think_s) for r in requests] == [
        *(((), 0), ((0,), 8.5), ((1,), 2.5)),
        *(((0,), 8.5), ((3,), 2.5), ((2, 4), 4.5)),
    ]


def test_times_cut_to_whole_seconds_are_no_overlap(write, sent):
    path = write("t.json", trace(call(0, [1]), call(1, [1], think_time=0.2), call(3000, [1], think_time=2997)))
    assert [(r.after, r.think_s) for r in sent(f"{path}:max_think=60")] == [((), 0), ((0,), 0.2), ((1,), 60)]


def test_a_session_may_be_longer_than_a_row(write, tokenizer, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_CHARACTERS", 500)
    path = write(
        "t.json", trace(*(call(2 * t, [1, t + 2]) for t in range(20)), call(50, [1], out=0), call(60, [1] * 9))
    )
    workload = open_workload(parse_data(path), tokenizer, 300)
    assert (workload.mean_turns, workload.skipped) == (20, {"no output tokens": 1, "longer than the context": 1})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (trace(call(0, []), call("late", []), indent=1), "line 11: a request's t must be a number"),
        (trace(call(0, "x")), "line 1: hash_ids must be a list"),
        (trace(call(0, []), scope="all"), "line 1: hash_id_scope must be local or global"),
        (trace(call(0, []), indent=1)[:-2], "line 13: a comma or the object's closing } is missing"),
        ('\n{"prompt": "a"}', "line 2: this is neither a Weka trace nor OpenTelemetry spans"),
    ],
)
def test_a_wrong_file_in_a_folder_is_refused_with_its_line(write, tokenizer, tmp_path, text, cause):
    write("a.json", trace(call(0, [1])))
    write("b.json", text)
    with pytest.raises(WorkloadError, match=f"b.json, {cause}"):
        open_workload(parse_data(str(tmp_path)), tokenizer, None)

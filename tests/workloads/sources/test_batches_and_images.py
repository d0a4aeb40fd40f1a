import base64
import json
import struct
import zlib

import pyarrow.parquet
import pytest
from tokenizers import Tokenizer

from harness.host.hub import tokenizer_file
from workloads.catalog import open_workload
from workloads.errors import WorkloadError
from workloads.parse import parse_data
from workloads.request import PromptForm, Selection
from workloads.workload import session_source

URL = "http://127.0.0.1:1/never-fetched.png"


@pytest.fixture(scope="module")
def words():
    return tokenizer_file("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def rows(tmp_path):
    def write(*entries):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, entries)))
        return f"{tmp_path / 'rows.jsonl'}:order=file"

    return write


def opened(data, tokenizer=None, task=None, context=None, count=2, **selection):
    workload = open_workload(parse_data(data), tokenizer, context, task=task)
    source = session_source(workload, PromptForm(workload.forms[0]), Selection(1, "a", **selection))
    return workload, [request.whole() for index in range(count) for request in source(index)]


def images_of(request):
    parts = (part for message in request.prompt if isinstance(message["content"], list) for part in message["content"])
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def test_generated_batches_have_exact_lengths_and_no_text_twice(words):
    count = Tokenizer.from_file(words).encode
    _, requests = opened("input=12:batch=3", words, "embeddings")
    assert [len(count(text)) for each in requests for text in each.documents] == [12] * 6
    assert len({text for each in requests for text in each.documents}) == 6 and requests[0].input_tokens == 36
    _, [ranking, _] = opened("input=12:batch=3:query=5", words, "rerank")
    assert (len(count(ranking.prompt)), len(ranking.documents), ranking.input_tokens) == (5, 3, None)


def test_a_files_texts_go_as_its_rows_or_in_batches_and_are_marked_on_a_second_pass(rows):
    line = {"url": "/v1/embeddings", "body": {"input": "c"}}
    data = rows({"input": ["a", "b"]}, line, {"input": [1, 2]}, {"input": " "}, {"text": "long " * 99}, {"id": 1})
    workload, requests = opened(data, task="embeddings", context=50)
    assert [each.documents for each in requests] == [("a", "b"), ("c",)]
    assert workload.skipped == dict.fromkeys(
        ("not a text prompt", "empty text", "longer than the context", "no column of texts"), 1
    )
    _, [first, second] = opened(f"{data}:batch=2", task="embeddings", context=50, first_marked_pass=1)
    assert (first.documents, second.documents[0], second.documents[1][-2:]) == (("a", "b"), "c", "\na")


def test_a_files_queries_keep_their_documents(rows):
    data = rows({"query": "q", "documents": ["a", {"text": "b"}, "c"]}, {"query": "r", "passages": '["d"]'})
    assert [(each.prompt, each.documents) for each in opened(f"{data}:batch=2", task="rerank")[1]] == [
        ("q", ("a", "b")),
        ("r", ("d",)),
    ]
    with pytest.raises(WorkloadError, match=r"line 1.*no column of documents"):
        opened(rows({"query": "q"}), task="rerank")


@pytest.mark.parametrize(
    ("data", "task", "remedy"),
    [
        ("input=8:batch=2", None, "--api embeddings"),
        ("in_out_8_8", "embeddings", "input=128:batch=16"),
        ("in_out_8_8:batch=2", "embeddings", "no output"),
        ("input=8:query=2", "embeddings", "--api rerank"),
        ("in_out_8_8:images=1:image_size=big", None, "512x512"),
        ("in_out_8_8:images=64:image_size=8192x8192", None, "fewer or smaller"),
    ],
)
def test_data_that_cannot_be_sent_is_refused(words, data, task, remedy):
    with pytest.raises(WorkloadError, match=remedy):
        opened(data, words, task)


def test_generated_images_are_fresh_repeatable_and_of_the_asked_size(words):
    data = "in_out_64_4:images=2:image_size=20x17:turns=2"
    workload, requests = opened(data, words)
    first, second, _, last = map(images_of, requests)
    assert second[:2] == first and len({*second, *last}) == 8 and workload.images == requests[1].images == 4
    assert opened(data, words)[1] == requests and images_of(opened(data, words, nonce="x")[1][0]) != first
    assert (requests[0].input_tokens, requests[0].likely_tokens) == (None, 64)
    png = base64.b64decode(first[0].removeprefix("data:image/png;base64,"))
    assert struct.unpack(">II", png[16:24]) == (20, 17) and len(zlib.decompress(png[41:-16])) == 17 * (1 + 3 * 20)


def test_a_rows_images_go_as_they_are_and_only_the_server_counts_them(rows, words):
    def user(*parts):
        return {"messages": [{"role": "user", "content": list(parts)}]}

    linked = {"type": "image_url", "image_url": {"url": URL, "detail": "low"}}
    inline = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    text = {"type": "text", "text": "What is it?"}
    data = rows(user(linked, text), user(inline), user({"type": "input_image", "image_url": "a.png"}))
    workload, [first, second, again] = opened(data, words, count=3, first_marked_pass=1)
    assert first.prompt == user(linked, text)["messages"] and (first.input_tokens, first.images) == (None, 1)
    assert images_of(second) == ["data:image/png;base64,AAAA"]
    assert again.marked and again.prompt[0]["content"][1:] == [linked, text]
    assert workload.skipped == {"an image is neither data nor a URL": 1}


def test_a_column_of_images_is_sent_or_its_row_is_counted(rows, tmp_path):
    said = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A cat."}]
    data = rows({"text": "What?", "images": [URL, URL]}, {"image": URL, "conversations": said}, {"text": "Plain"})
    _, [two, one, plain] = opened(data, count=3)
    assert (images_of(two), images_of(one), plain.images) == ([URL, URL], [URL], 0)
    assert one.prompt[0]["content"][1:] == [{"type": "text", "text": "What?"}]

    table = pyarrow.table({"question": ["What?"], "image": [{"bytes": b"\xff\xd8\xff", "path": "a.jpg"}]})
    pyarrow.parquet.write_table(table, tmp_path / "hub.parquet")
    assert images_of(opened(str(tmp_path / "hub.parquet"))[1][0]) == ["data:image/jpeg;base64,/9j/"]

    data = rows({"prompt": "What?", "image": "cat.jpg"})
    with pytest.raises(WorkloadError, match=r"neither data nor a URL: 1.*column=NAME"):
        opened(data)
    assert opened(f"{data}:column=prompt")[1][0].prompt == "What?"


def test_a_tables_texts_and_lists(tmp_path, rows):
    def table(text):
        (tmp_path / "table.csv").write_text(text)
        return str(tmp_path / "table.csv")

    assert opened(table("id;Sentence\n1;a, b\n"), task="embeddings")[1][0].documents == ("a, b",)
    assert opened(table('query,docs\nq,"[ ""a"", ""b"" ]"\n'), task="rerank")[1][0].documents == ("a", "b")
    marco = rows({"query": "q", "passages": {"passage_text": ["a", "b"], "is_selected": [0, 1]}})
    assert opened(marco, task="rerank")[1][0].documents == ("a", "b")
    with pytest.raises(WorkloadError, match=r"line 2.*not valid JSON"):  # else it would be one document
        opened(table("query,docs\nq,['a' 'b']\n"), task="rerank")

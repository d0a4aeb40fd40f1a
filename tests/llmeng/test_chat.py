"""Chat templates, the engine's and the harness's, against transformers'; and reading calls and reasoning."""

import json

import jinja2
import msgspec
import pytest
from tokenizers import Tokenizer

from engines.llmeng.api.calls import BareCalls, TaggedCalls, reader_for
from engines.llmeng.api.chat import Message, load_chat_template
from engines.llmeng.api.grammar import TAGS, reply_grammar, special_texts
from engines.llmeng.api.reasoning import ReasoningReader, stage_after
from engines.llmeng.api.tools import Function, calls_schema
from engines.llmeng.scheduling.grammars import Grammars
from workloads.tokenizer.template import chat_template

TEMPLATE = """\
{%- if tools is not none %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}
    {{- message.role + (' ' + message.name if message.name is defined else '') }}:
    {% if message.role == 'assistant' %}
        {%- generation -%}
            {{ message.reasoning_content | default('') }}{{ message.content }}
            {%- for call in message.tool_calls %} {{ call.id }} {{ call.function | tojson }}{% endfor %}
        {% endgeneration %}
    {% else %}
        {{- message.tool_call_id | default('') }} {{ message.content }}
    {% endif %}
{%- endfor %}
{%- if add_generation_prompt %}assistant:{{ eos_token }}{% endif %}"""


def conversation(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "name": "Zoë", "content": "Où?"},
        {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "rain"},
    ]


@pytest.fixture(params=["smollm2", "with tools"])
def folder(request, tmp_path, byte_tokenizer):
    if request.param == "smollm2":
        return request.getfixturevalue("smollm2")
    byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"chat_template": TEMPLATE, "eos_token": "<end>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_conversation_with_tool_calls_is_rendered_as_by_transformers(folder):
    from transformers import AutoTokenizer

    arguments = {"city": "Besançon"}
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        conversation(arguments), tokenize=False, add_generation_prompt=True
    )
    sent = msgspec.convert(conversation(json.dumps(arguments)), list[Message])
    messages = [each.for_template() for each in sent]
    assert load_chat_template(folder).render(messages=messages, add_generation_prompt=True) == expected
    assert chat_template(str(folder / "tokenizer.json"))(conversation(arguments)) == expected


def test_a_developers_message_reaches_the_template_as_the_systems():
    assert Message("developer", "Be brief.").for_template() == {"role": "system", "content": "Be brief."}


def test_a_call_in_the_older_form_is_refused_and_not_dropped():
    assert msgspec.convert({"role": "assistant", "function_call": None}, Message)
    with pytest.raises(msgspec.ValidationError, match="use tool_calls"):
        msgspec.convert({"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}, Message)


def test_each_tool_keeps_its_own_definitions(byte_tokenizer, make_config, tmp_path):
    def holding(value, **named):
        return {**named, "properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"const": value}}}

    nested = {"properties": {"y": holding(3, **{"$id": "urn:tool:part"})}}
    schemas = {"a": holding(1, **{"$id": "urn:tool:all"}), "b": holding(2, **{"$id": "urn:tool:all"}), "c": nested}
    grammar = reply_grammar(calls_schema([Function(*each) for each in schemas.items()], "required", parallel=True))
    byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
    matcher = Grammars(tmp_path, msgspec.structs.replace(make_config(), eos_ids=(256,))).compile(grammar).result()

    def fits(name, arguments):
        text = json.dumps([{"name": name, "arguments": arguments}])
        return matcher.deep_copy().consume_tokens(byte_tokenizer.encode(text).ids)

    for value in (1, 2, 3):
        found = [fits("a", {"x": value}), fits("b", {"x": value}), fits("c", {"y": {"x": value}})]
        assert found == [value == 1, value == 2, value == 3]


def test_arguments_that_are_not_json_reach_the_template_as_text():
    (_, message, _) = msgspec.convert(conversation('{"city": '), list[Message])
    assert message.for_template()["tool_calls"][0]["function"]["arguments"] == '{"city": '


ARGUMENTS = '{"to": "<é>}\\\\\\"", "n": {"m": 1}}'
BARE = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
CALL = f"<tool_call>\n{BARE}\n</tool_call>"
XML = '<function=f>\n<parameter=to>\n<é>}\\"\n</parameter>\n<parameter=n>\n{"m": 1}\n</parameter>\n</function>'
FUNCTIONS = [Function("f", {"properties": {"to": {"type": "string"}}})]
SIZES = [1, 2, 7, 500]


def read(reader, text, size):
    return [reader.add(text[at : at + size], last=at + size >= len(text)) for at in range(0, len(text), size)]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("kind", "text", "content", "count"),
    [
        (TaggedCalls, "a < b <tool", "a < b <tool", 0),
        (TaggedCalls, f"Let me see.{CALL}\n{CALL}!", "Let me see.\n!", 2),
        (TaggedCalls, f"<tool_call>oops</tool_call>{CALL}", "<tool_call>oops</tool_call>", 1),
        (TaggedCalls, f"{CALL}<tool_call>{{", "<tool_call>{", 1),
        (TaggedCalls, f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "f"}}</tool_call>', "", 1),
        (TaggedCalls, f"<tool_call>\n{XML}\n</tool_call>{CALL}", "", 2),
        (BareCalls, f' [{BARE[:-1]}, "id": "abc"}}, {BARE}]', "", 2),
        (BareCalls, BARE.replace("arguments", "parameters"), "", 1),
        (BareCalls, '{"name": "g", "arguments": {}}', '{"name": "g", "arguments": {}}', 0),
        (BareCalls, f"[1] {BARE}", f"[1] {BARE}", 0),
    ],
)
def test_calls_however_the_text_is_cut(size, kind, text, content, count):
    results = read(kind(FUNCTIONS), text, size)
    assert "".join(piece for piece, _ in results) == content
    assert "".join((name or "") + text for _, parts in results for name, text in parts) == f"f{ARGUMENTS}" * count


def test_arguments_are_passed_on_as_they_come():
    assert [part.arguments for _, parts in read(TaggedCalls(FUNCTIONS), CALL, 1) for part in parts] == ["", *ARGUMENTS]


def test_only_the_first_call_counts_unless_they_may_be_parallel():
    assert TaggedCalls(FUNCTIONS, parallel=False).add(CALL * 3, last=True)[1] == [("f", ""), (None, ARGUMENTS)]


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("<tool_call>{{ call.function | tojson }}</tool_call>", TaggedCalls),
        ("<tool_call><function=probe><parameter=key>1</parameter></function></tool_call>", TaggedCalls),
        ("<end>[{{ call.function | tojson }}]", BareCalls),
        ("<call>{{ call.function | tojson }}</call>", None),
        ("", None),
    ],
)
def test_a_template_shows_how_its_calls_are_read(body, kind, byte_tokenizer):
    environment = jinja2.Environment()
    environment.filters["tojson"] = json.dumps
    source = "user: ? assistant:{% for call in messages[-1].tool_calls %}" + body + "{% endfor %}"
    assert reader_for(environment.from_string(source), byte_tokenizer) is kind


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("assistant\n", "<think>\nIs a < b?\n</think>\n\nYes. <think>", "Is a < b?\n", "Yes. <think>"),
        ("assistant\n", " <thin ice", "", " <thin ice"),
        ("assistant\n<think>\n", "Hm.</think> No.", "Hm.", "No."),
        ("assistant\n<think>\n", "Cut </thi", "Cut </thi", ""),
        ("<think>\n\n</think>\n\n", "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning_however_the_text_is_cut(size, prompt, text, reasoning, content):
    results = read(ReasoningReader(stage_after(prompt)), text, size)
    assert ["".join(each) for each in zip(*results, strict=True)] == [reasoning, content]


@pytest.mark.parametrize(("adding", "text"), [("add_tokens", "<think>"), ("add_special_tokens", "[é]")])
def test_a_schema_may_fix_text_that_spells_a_special_token(adding, text, byte_tokenizer, make_config, tmp_path):
    tokenizer = Tokenizer.from_str(byte_tokenizer.to_str())
    getattr(tokenizer, adding)([text])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    grammars = Grammars(tmp_path, msgspec.structs.replace(make_config(), eos_ids=(256,)))
    matcher = grammars.compile(reply_grammar({"const": text}, special=special_texts(tokenizer))).result()
    for token in byte_tokenizer.encode(f'"{text}"').ids:
        assert int.from_bytes(matcher.compute_bitmask(), "little") >> token & 1
        matcher.consume_token(token)
    assert matcher.is_accepting()


@pytest.mark.parametrize("adding", [None, "add_tokens", "add_special_tokens"])
def test_a_schema_applies_after_the_reasoning_and_beside_calls(adding, byte_tokenizer, make_config, tmp_path):
    tokenizer = Tokenizer.from_str(byte_tokenizer.to_str())
    if adding:
        getattr(tokenizer, adding)(list(TAGS))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    grammars = Grammars(tmp_path, msgspec.structs.replace(make_config(), eos_ids=(256,)))
    tags = {tokenizer.token_to_id(tag): tag for tag in TAGS if adding}

    def fits(text, stage, or_calls=False):
        grammar, tokens = (
            reply_grammar({"enum": [[1, 2]]}, stage, or_calls=or_calls, tags=tags),
            tokenizer.encode(text).ids,
        )
        matcher = grammars.compile(grammar).result().deep_copy()
        assert not matcher.is_error()
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    assert fits("<think>\nSo, [3]?\n</think>\n\n[1, 2]", "undecided")
    assert fits("[1, 2]", "undecided")
    assert fits("</think>[1, 2]", "reasoning")
    assert fits(f"Hm.</think>\n{CALL}\n{CALL}", "reasoning", or_calls=True)
    assert not fits(f"Hm.</think>\n{CALL}", "reasoning")
    assert not fits("Hm.</think>So</think>[1, 2]", "reasoning")
    assert not fits("[1, 2]", "reasoning")
    assert not fits("<think></think>[1, 2]", "content")

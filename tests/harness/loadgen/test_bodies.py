import msgspec
import pytest

from harness.loadgen.parent.bodies import encode_request, encode_session
from harness.loadgen.protocols import PROTOCOLS
from harness.loadgen.spec import Target
from workloads.request import History, Request

TOOLS = [{"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}]
CHAT_APIS = [name for name, protocol in PROTOCOLS.items() if "chat" in protocol.forms]


def chain(parts, wrap=lambda part: part, **fields):
    history, requests = None, []
    for number, part in enumerate(parts):
        requests.append(Request(wrap(part), None, 5 + number, history=history, **fields))
        history = History(history, part)
    return tuple(requests)


def agent(turns, *more):
    parts = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": 'Say "é".'}]]
    for turn in range(turns):
        call = {"id": f"c{turn}", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": f"c{turn}", "content": f"{turn}\n" * 100}
        parts.append([{"role": "assistant", "content": None, "tool_calls": [call]}, result])
    return chain([*parts, *more], tools=TOOLS)


def check_joined_bodies(api, session):
    target = Target(url="", model="m", api=api, body={"temperature": 0})
    prepared = encode_session(target, session, 0, 0, None)
    assert [prepared.body(turn) for turn in prepared.turns] == [encode_request(target, each).body for each in session]
    return prepared


@pytest.mark.parametrize("api", CHAT_APIS)
def test_joined_pieces_are_the_whole_body_in_every_api(api):
    reply, user = {"role": "assistant", "content": "a"}, {"role": "user", "content": "u"}
    check_joined_bodies(api, agent(3, [reply, {"role": "system", "content": "s"}, user], [reply, user]))
    check_joined_bodies(api, agent(1, [user], [reply], [reply, user]))
    check_joined_bodies(api, chain(["a\n", ' "b"', " c"], lambda text: [{"role": "user", "content": text}]))


@pytest.mark.parametrize("parts", [[[1, 2], [3], [4, 5]], ["a\n", ' "b"', " é"]])
def test_ids_and_text_are_joined_too(parts):
    assert all(turn.pieces for turn in check_joined_bodies("completions", chain(parts)).turns[1:])


@pytest.mark.parametrize("api", CHAT_APIS)
def test_a_session_twice_as_long_takes_twice_the_room(api):
    short, long = (len(msgspec.msgpack.encode(check_joined_bodies(api, agent(turns)))) for turns in (40, 80))
    assert long < 2.1 * short


def test_only_a_reply_without_a_schema_is_forced_to_its_length():
    target = Target(url="", model="m", body={"temperature": 0, "ignore_eos": True}, forcing_fields=("ignore_eos",))

    def is_forced(**fields):
        turn = encode_request(target, Request([{"role": "user", "content": "u"}], None, 5, **fields))
        body = msgspec.json.decode(turn.body)
        assert body.items() >= (fields | {"temperature": 0}).items() and turn.keeps_reply != ("ignore_eos" in body)
        return "ignore_eos" in body

    assert is_forced() and is_forced(tools=TOOLS, tool_choice="none") and is_forced(response_format={"type": "text"})
    assert not is_forced(tools=TOOLS) and not is_forced(response_format={"type": "json_object"})

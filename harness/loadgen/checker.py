"""A process that checks replies against their requests' tools and schemas, once the load is over.

It is a process so that a timer can interrupt a pattern that would take for ever, whichever thread ran the load.
"""

import json
import signal
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from harness.loadgen.ipc.messages import Checked, CheckJob, Verdict
from harness.loadgen.protocols.base import KeptReply, ToolCall

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

LONGEST_CHECK_S = 1.0  # of CPU time, for one reply
HASTY_CHECK_S = 0.02  # once this many checks have run out of time:
PATIENCE = 3
_NO_PARAMETERS = {"type": "object"}


class Invalid(Exception):
    """The reply is wrong. The argument says how."""


class Unchecked(Exception):
    """The reply can be called neither right nor wrong. The argument says why."""


class _OutOfTime(BaseException):
    """Not an Exception, which a library might catch."""


def check_tool_calls(fields: dict[str, Any], reply: KeptReply) -> bool:
    """False if there is nothing to check: the reply calls no tool, and did not have to."""
    choice, calls = fields.get("tool_choice", "auto"), reply.tool_calls
    if not fields.get("tools") or choice == "none":
        return False
    functions = {tool["function"]["name"]: tool["function"] for tool in fields["tools"]}
    names, is_required = _allowed(choice)
    if not calls and is_required:
        raise Invalid("no tool was called")
    for call in calls:
        if call.name not in functions:
            raise Invalid("an unknown tool was called")
        if names and call.name not in names:
            raise Invalid("another tool than the chosen one was called")
    for call, arguments in [(call, _arguments(call)) for call in calls]:
        _validate(arguments, functions[call.name].get("parameters") or _NO_PARAMETERS, "the arguments break their")
    return bool(calls)


def check_json(fields: dict[str, Any], reply: KeptReply) -> bool:
    """False if there is nothing to check: no JSON was asked for, or a tool was called instead."""
    asked = fields.get("response_format") or {}
    if asked.get("type") not in ("json_object", "json_schema") or (reply.calls and fields.get("tools")):
        return False
    named = asked.get("json_schema")
    schema = (named if isinstance(named, dict) else asked).get(
        "schema", asked["type"] == "json_schema" or _NO_PARAMETERS
    )
    _validate(_parsed(reply.text, "the reply is"), schema, "the reply breaks its")
    return True


def _allowed(choice: Any) -> tuple[list[Any], bool]:
    """The tools that a tool_choice narrows the call to, if it does, and whether there must be a call."""
    match choice:
        case {"allowed_tools": {"tools": list(tools)} as allowed}:
            return [name for tool in tools for name in _allowed(tool)[0]], allowed.get("mode") == "required"
        case {"function": {"name": name}} | {"name": name}:
            return [name], True
    return [], choice == "required"


def _arguments(call: ToolCall) -> Any:
    arguments = _parsed(call.arguments or "{}", "the arguments are")
    if not isinstance(arguments, dict):
        raise Invalid("the arguments are not an object")
    return arguments


def _parsed(text: str, subject: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except ValueError:
        raise Invalid(f"{subject} not JSON") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _validate(value: Any, schema: Any, subject: str) -> None:
    from referencing.exceptions import Unresolvable

    try:
        validator = _validator(msgspec.json.encode(schema))
        is_valid = validator and validator.is_valid(value)
    except Unresolvable:
        raise Unchecked("a $ref leads outside the schema") from None
    except RecursionError:
        raise
    except Exception:  # a user's schema can break the library in any way, as with a pattern that Python lacks
        is_valid = None
    if is_valid is None:
        raise Unchecked("the schema is not valid JSON Schema")
    if not is_valid:
        raise Invalid(f"{subject} schema")


@lru_cache(maxsize=4096)
def _validator(encoded: bytes) -> "Validator | None":
    """Its registry is empty and has no way to retrieve, so no $ref is ever fetched."""
    from jsonschema import Draft7Validator, Draft202012Validator, validators
    from referencing import Registry

    schema = msgspec.json.decode(encoded)
    for default in (Draft202012Validator, Draft7Validator):
        kind = validators.validator_for(schema, default)
        if kind(kind.META_SCHEMA, registry=Registry()).is_valid(schema):
            return kind(schema, registry=Registry())
    return None


class Checker:
    def __init__(self) -> None:
        self._timeouts = 0
        _validator(b"{}")  # the library's import must not count against a reply's time
        signal.signal(signal.SIGVTALRM, self._interrupt)

    def verdict(self, check: Callable[[Any, KeptReply], bool], fields: Any, reply: KeptReply) -> Verdict | None:
        try:
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, LONGEST_CHECK_S if self._timeouts < PATIENCE else HASTY_CHECK_S)
                return Verdict(True) if check(fields, reply) else None
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except Invalid as fault:
            return Verdict(False, "cut off at the length limit" if reply.cut_off else str(fault))
        except Unchecked as cause:
            return Verdict(None, str(cause))
        except RecursionError:
            return Verdict(None, "the schema or the reply is nested too deeply")
        except _OutOfTime:
            return Verdict(None, "the check took too long")

    def _interrupt(self, *_: Any) -> NoReturn:
        self._timeouts += 1
        raise _OutOfTime


def main() -> None:
    job, checker = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=CheckJob), Checker()
    checked = []
    for number, kept in job.replies:
        fields, reply = msgspec.json.decode(job.fields[number]), msgspec.msgpack.decode(kept, type=KeptReply)
        checked.append(Checked(*(checker.verdict(check, fields, reply) for check in (check_tool_calls, check_json))))
    sys.stdout.buffer.write(msgspec.msgpack.encode(checked))


if __name__ == "__main__":
    main()

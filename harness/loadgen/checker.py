"""A process that checks replies against their requests' tools and schemas, once the load is over.

It is a process so that a timer and a limit on memory can interrupt a costly pattern, whichever thread ran the load.
"""

import json
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from resource import RLIMIT_AS, setrlimit
from typing import Any, NoReturn

import msgspec
import psutil
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from jsonschema.protocols import Validator
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from harness.loadgen.ipc.messages import Checked, CheckJob, Verdict
from harness.loadgen.protocols.base import KeptReply, ToolCall

LONGEST_CHECK_S = 1.0  # of CPU time, for one reply
HASTY_CHECK_S = 0.02  # once this many checks have run out of time:
PATIENCE = 3
SPARE_MEMORY = 512 << 20  # beyond what the replies and schemas take
_ANY_OBJECT = {"type": "object"}
_NOT_A_SCHEMA = "the schema is not valid JSON Schema"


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
    functions = (tool["function"] for tool in fields["tools"])
    schemas = {function["name"]: function.get("parameters") or _ANY_OBJECT for function in functions}
    names, is_required = _allowed(choice)
    if not (calls or is_required):
        return False
    # Where no reply could be found valid, counting the invalid ones would make the share 0.
    called = [call.name for call in calls if call.name in schemas]
    for name in called or [name for name in names if name in schemas][:1] or list(schemas)[:1]:
        _validator(schemas[name])
    if not calls:
        raise Invalid("no tool was called")
    for call in calls:
        if call.name not in schemas:
            raise Invalid("an unknown tool was called")
        if names and call.name not in names:
            raise Invalid("another tool than the chosen one was called")
        if not _validator(schemas[call.name]).is_valid(_arguments(call)):
            raise Invalid("the arguments break their schema")
    return True


def check_json(fields: dict[str, Any], reply: KeptReply) -> bool:
    """False if there is nothing to check: no JSON was asked for, or a tool was called instead."""
    asked = fields.get("response_format") or {}
    if asked.get("type") not in ("json_object", "json_schema") or (reply.calls and fields.get("tools")):
        return False
    named = asked.get("json_schema")
    default = {} if asked["type"] == "json_schema" else _ANY_OBJECT
    validator = _validator((named if isinstance(named, dict) else asked).get("schema", default))
    if not validator.is_valid(_parsed(reply.text, "the reply is")):
        raise Invalid("the reply breaks its schema")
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
    except (ValueError, RecursionError):  # a model that is caught in a loop opens brackets without end
        raise Invalid(f"{subject} not JSON") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _validator(schema: Any) -> Validator:
    if isinstance(compiled := _compiled(msgspec.json.encode(schema)), str):
        raise Unchecked(compiled)
    return compiled


@lru_cache(maxsize=4096)
def _compiled(encoded: bytes) -> Validator | str:
    """Or else why the schema can check nothing. The registry is empty and cannot retrieve, so no $ref is fetched."""
    schema = msgspec.json.decode(encoded)
    for default in (Draft202012Validator, Draft7Validator):
        kind = validators.validator_for(schema, default)
        if kind(kind.META_SCHEMA, registry=Registry()).is_valid(schema):
            resource = specification_with(kind.META_SCHEMA["$schema"]).create_resource(schema)
            try:
                _follow(resource, Registry().resolver_with_root(resource))
            except Unresolvable:
                return "a $ref leads outside the schema"
            except re.error:
                return "Python cannot read a pattern of the schema"
            return _with_exact_multiples(kind)(schema, registry=Registry())
    return _NOT_A_SCHEMA


def _follow(resource: Resource[Any], resolver: Any) -> None:
    """Tries each reference and pattern, which the library would come upon only with some replies."""
    for keyword, value in resource.contents.items() if isinstance(resource.contents, dict) else ():
        if keyword in ("$ref", "$dynamicRef"):
            resolver.lookup(value)
        elif keyword == "pattern":
            re.compile(value)
    for inner in resource.subresources():
        _follow(inner, resolver.in_subresource(inner))


@lru_cache
def _with_exact_multiples(kind: type[Validator]) -> type[Validator]:
    """The library divides floats, by which 19.99 is no multiple of 0.01."""

    def multiple_of(validator: Validator, divisor: float, value: Any, _: Any) -> Iterator[ValidationError]:
        if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(divisor)):
            yield ValidationError("not a multiple")

    extended: type[Validator] = validators.extend(kind, {"multipleOf": multiple_of})  # type: ignore[no-untyped-call]
    return extended


class Checker:
    def __init__(self) -> None:
        self._timeouts = 0
        signal.signal(signal.SIGPROF, self._interrupt)

    def verdict(self, check: Callable[[Any, KeptReply], bool], fields: Any, reply: KeptReply) -> Verdict | None:
        try:
            try:
                signal.setitimer(signal.ITIMER_PROF, LONGEST_CHECK_S if self._timeouts < PATIENCE else HASTY_CHECK_S)
                return Verdict(True) if check(fields, reply) else None
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except Invalid as fault:
            return Verdict(False, "cut off at the length limit" if reply.cut_off else str(fault))
        except Unchecked as cause:
            return Verdict(None, str(cause))
        except RecursionError:
            return Verdict(None, "the schema or the reply is nested too deeply")
        except MemoryError:
            self._timeouts += 1
            return Verdict(None, "the check took too much memory")
        except _OutOfTime:
            return Verdict(None, "the check took too long")
        except Exception:  # a user's schema can break the library in any way
            return Verdict(None, _NOT_A_SCHEMA)

    def _interrupt(self, *_: Any) -> NoReturn:
        self._timeouts += 1
        raise _OutOfTime


def main() -> None:
    job, checker = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=CheckJob), Checker()
    most = psutil.Process().memory_info().vms + SPARE_MEMORY
    with suppress(ValueError):  # the limit is lower already
        setrlimit(RLIMIT_AS, (most, most))
    checked = []
    for number, kept in job.replies:
        fields, reply = msgspec.json.decode(job.fields[number]), msgspec.msgpack.decode(kept, type=KeptReply)
        checked.append(Checked(*(checker.verdict(check, fields, reply) for check in (check_tool_calls, check_json))))
    sys.stdout.buffer.write(msgspec.msgpack.encode(checked))


if __name__ == "__main__":
    main()

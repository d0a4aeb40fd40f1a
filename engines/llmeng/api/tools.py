"""Tools and response formats: what a request offers, and the schema that its reply must fit."""

from typing import Annotated, Any, Literal

import msgspec

from engines.llmeng.api.limits import MAX_TOOLS

Json = dict[str, Any]
ANY_OBJECT: Json = {"type": "object"}
NO_ARGUMENTS: Json = {"type": "object", "additionalProperties": False}


class Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=r'\A[^"\\\x00-\x1f]{1,256}\Z')]  # JSON writes it without escapes
    parameters: Json | None = None


class Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class NamedSchema(msgspec.Struct):
    schema: Json


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("response_format needs json_schema.schema")

    @property
    def schema(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.schema
        return ANY_OBJECT if self.type == "json_object" else None


Offered = Annotated[list[Json], msgspec.Meta(max_length=MAX_TOOLS)]
"""As they were sent, since the template prints them."""
ToolChoice = Literal["auto", "none", "required"] | Tool


def functions_of(offered: list[Json]) -> list[Function]:
    return [tool.function for tool in msgspec.convert(offered, list[Tool])]


def calls_schema(functions: list[Function], choice: ToolChoice, parallel: bool) -> Json | None:
    """For a choice that forces a call: a list of calls."""
    if isinstance(choice, Tool):
        functions, parallel = [each for each in functions if each.name == choice.function.name], False
    elif choice != "required":
        return None
    parameters = {str(index): ANY_OBJECT | (each.parameters or NO_ARGUMENTS) for index, each in enumerate(functions)}
    calls = [
        {
            **NO_ARGUMENTS,
            "properties": {"name": {"const": each.name}, "arguments": {"$ref": f"#/$defs/{key}"}},
            "required": ["name", "arguments"],
        }
        for key, each in zip(parameters, functions, strict=True)
    ]
    for schema in parameters.values():
        schema.pop("$id", None)  # Two tools may have the same.
    definitions = {key: _moved(schema, f"#/$defs/{key}") for key, schema in parameters.items()}
    most = {} if parallel else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **most, "$defs": definitions}


def _moved(schema: Any, root: str) -> Any:
    """With its references to itself pointing beneath `root`. Those of a part with an `$id` refer to that part."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, dict) or isinstance(schema.get("$id"), str):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = root + target[1:]
    return moved

"""The parsers with which each engine reads a model's tool calls and reasoning, by the names in its source.

A model's family does not decide them, since Qwen3 and Qwen3-Coder share one architecture. Its chat template does.
llama.cpp and transformers take no flag: they go by the template themselves.
"""

import re
from typing import NamedTuple

from engines.spec import Engine


class Format(NamedTuple):
    sign: str  # a pattern to find in "MODEL_TYPE\nCHAT TEMPLATE"
    vllm: str | None = None
    sglang: str | None = None
    lmdeploy: str | None = None
    trtllm: str | None = None
    xllm: str | None = None
    llmeng: str | None = None


_DEEPSEEK_CALLS = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
_DEEPSEEK_V41 = "\\Adeepseek_v41|<\uff5cDSML\uff5c calls>"
_LAGUNA = Format("<available_tools>.*<arg_key>|<arg_key>.*<available_tools>", "poolside_v1", "poolside_v1")
_INKLING = Format(r"<\|content_invoke_tool_json\|>", "inkling", "inkling")
_MUSE = Format("<atem:function_calls>", "muse_glimmer", "muse")
# In both tables, the first format whose sign is found is the model's.
TOOL_FORMATS = {
    "harmony": Format(r"<\|channel\|>", "openai", "gpt-oss"),
    "deepseek-v4.1": Format(_DEEPSEEK_V41, "deepseek_v41", "deepseekv41"),
    "deepseek-v4": Format(r"\Adeepseek_v4\n", "deepseek_v4", "deepseekv4", "deepseek-v4", None, "deepseekv4"),
    "deepseek-v3.2": Format(
        r"\Adeepseek_v32\n", "deepseek_v32", "deepseekv32", "deepseek-v32", "deepseek_v32", "deepseekv32"
    ),
    "deepseek-v3": Format(
        f"{_DEEPSEEK_CALLS}.*```json", "deepseek_v3", "deepseekv3", None, "deepseek_v3", "deepseekv3"
    ),
    "deepseek-v3.1": Format(_DEEPSEEK_CALLS, "deepseek_v31", "deepseekv31", None, "deepseek_v31"),
    "kimi-k2": Format(r"<\|tool_calls_section_begin\|>", "kimi_k2", "kimi_k2", "kimi_k2", "kimi_k2", "kimi_k2"),
    "laguna": _LAGUNA,
    "inkling": _INKLING,
    "muse": _MUSE,
    "lfm2": Format(r"<\|tool_call_start\|>|\Alfm2", "lfm2", "lfm2"),
    "glm-4.7": Format(r"\{function-name\}<arg_key>", "glm47", "glm47", "glm47", None, "glm47"),
    "glm-4.5": Format("<arg_key>", "glm45", "glm45", None, None, "glm45"),
    "minimax-m2": Format("<minimax:tool_call>", "minimax_m2", "minimax-m2"),
    "gemma-4": Format(r"\Agemma4", "gemma4", "gemma4"),
    "qwen3-coder": Format(
        "<function=.*<parameter=",
        "qwen3_coder",
        "qwen3_coder",
        "qwen3coder",
        "qwen3_coder",
        "qwen3_coder",
        "qwen3_coder",
    ),
    "mistral": Format(r"\[TOOL_CALLS\]", "mistral", "mistral", llmeng="mistral"),
    "llama-4": Format(r"<\|header_start\|>", "llama4_pythonic", "pythonic"),
    "llama-3": Format(
        r"<\|start_header_id\|>(?!.*<tool_call>)", "llama3_json", "llama3", "llama3", llmeng="llama3_json"
    ),
    # JSON in <tool_call> tags, as Qwen3 writes. Any other model gets it too, as vLLM takes no tools without a parser.
    "hermes": Format("", "hermes", "qwen25", "qwen", "qwen3", "qwen25", "hermes"),
}
REASONING_FORMATS = {
    "harmony": Format(r"<\|channel\|>", "openai_gptoss", "gpt-oss"),
    "deepseek-v4.1": Format(_DEEPSEEK_V41, "deepseek_v41", "deepseek-v41"),
    "deepseek-v4": Format(r"\Adeepseek_v4\n", "deepseek_v4", "deepseek-v4", "deepseek-v4"),
    "deepseek-v3.2": Format(r"\Adeepseek_v32\n", "deepseek_v3", "deepseek-v3", "deepseek-v32"),
    "deepseek-v3.1": Format(rf"\bthinking is defined.*{_DEEPSEEK_CALLS}", "deepseek_v3", "deepseek-v3", "deepseek-v3"),
    "kimi-k2": Format(
        r"\A(?=.*<think>).*<\|tool_calls_section_begin\|>", "kimi_k2", "kimi_k2", "default", "deepseek-r1"
    ),
    "laguna": _LAGUNA,
    "inkling": _INKLING,
    "muse": _MUSE,
    "glm-4.5": Format("<arg_key>", "glm45", "glm45", "default", None, "glm45"),
    "minimax-m2": Format("<minimax:tool_call>", "minimax_m2", "minimax", "default", "deepseek-r1"),
    "gemma-4": Format(r"\Agemma4", "gemma4", "gemma4"),
    "qwen3": Format("enable_thinking.*<think>", "qwen3", "qwen3", "default", "qwen3", "qwen3", "qwen3"),
    # The prompt itself opens the thought, as for DeepSeek-R1 and Qwen3's Thinking models.
    "always": Format(
        "add_generation_prompt.*<think>",
        "deepseek_r1",
        "deepseek-r1",
        "default",
        "deepseek-r1",
        "deepseek-r1",
        "deepseek_r1",
    ),
}
_FLAGS = {"trtllm": ("--tool_parser", "--reasoning_parser"), "xllm": ("--tool_call_parser", "--reasoning_parser")}
_USUAL_FLAGS = ("--tool-call-parser", "--reasoning-parser")


def formats_of(model_type: str | None, template: str) -> tuple[str | None, str | None]:
    """How a model writes tool calls, and how it marks its reasoning if it does."""
    text = f"{model_type}\n{template}"
    tools, reasoning = (
        next((name for name, each in table.items() if re.search(each.sign, text, re.DOTALL)), None)
        for table in (TOOL_FORMATS, REASONING_FORMATS)
    )
    return tools, reasoning


def parser_flags(engine: Engine, adapter: str) -> list[str]:
    """None of them if the data has no tools or schemas. A parser that the user names in `args` replaces ours."""
    given = {word.partition("=")[0].replace("_", "-") for word in engine.settings.get("args", ())}
    formats = TOOL_FORMATS.get(engine.tool_format or ""), REASONING_FORMATS.get(engine.reasoning_format or "")
    words = ["--enable-auto-tool-choice"] if adapter == "vllm" and engine.tool_format else []
    for flag, found in zip(_FLAGS.get(adapter, _USUAL_FLAGS), formats, strict=True):
        if found and (name := getattr(found, adapter)) and flag.replace("_", "-") not in given:
            words += [flag, name]
    return words

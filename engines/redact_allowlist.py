"""The values that are safe to show. All others are masked, so a gap in these tables leaks nothing."""

import re

# Words of a name that say what its value is.
_QUANTITY = """max min count size sizes len length tokens seqs requests blocks bytes kb mb gb gib ms seconds timeout
interval port threads workers layers gpus nodes rank parallel batch bs chunk context ctx window steps ratio fraction
utilization percent limit threshold rate budget slots capacity space seed reuse"""
_CHOICE = """dtype type backend backends policy format parser level mode method algorithm algo device devices impl
strategy scheduler quantization quantize precision engine task runner role connector attention arch quirk bind
version effort tier verbosity"""
_PLACE = """model tokenizer path dir file folder home cache template config revision image venv preload pythonpath
alias"""
_ADDRESS = """host ip addr address url endpoint proxy ifname"""
_CREDENTIAL = """keys secrets pass passwd passphrase passcode pwd pw pin auth authorization credential credentials pat
cookie header headers sig signature"""
_WORDS = """auto none default on off yes no all half float bfloat16 float16 float32 bf16 fp16 fp32 fp8 fp4 f16 f32 int8
int4 fp8_e4m3 fp8_e5m2 q8_0 q4_0 awq gptq cpu cuda gpu debug info warning error serve server run start launch exec
api_server python python3 uvicorn vllm sglang expandable_segments:true expandable_segments:false
localhost 127.0.0.1 0.0.0.0 && || | ; & > >> 2>&1 /dev/null"""
QUANTITY, CHOICE, PLACE, ADDRESS, CREDENTIAL, WORDS = (
    frozenset(text.split()) for text in (_QUANTITY, _CHOICE, _PLACE, _ADDRESS, _CREDENTIAL, _WORDS)
)
_SHORT_FLAGS = {"-c": "ctx", "-b": "batch", "-ub": "batch", "-m": "model", "-ctk": "type", "-ctv": "type"}
_SHORT_FLAGS |= {"-sm": "mode", "-md": "model", "-hf": "--hf-repo"}
_COUNTS = ("max", "min", "num", "n")  # as a name's first word

_NUMBERS = re.compile(r"-?\d{1,15}(\.\d+)?([eE]-?\d+|[kKMGT]i?B?)?([,:|-]\d+)*")
_FEW_DIGITS = re.compile(r"-?\d{1,3}(\.\d{1,3})?(,\d{1,2})*")
_IDENTIFIER = re.compile(r"[A-Za-z0-9][\w.,:+-]{0,39}")
_PATH = re.compile(r"[\w./~+ -]+(:[/~][\w./+-]+)*")
_FILE = re.compile(r"[\w./~+-]+\.(py|sh|js|jar|gguf|safetensors|json|jsonl|yaml|yml|toml|jinja|log|txt)")
_HOST = re.compile(r"([a-z]+://)?[\w.-]+(:(\d{1,5}|\{port\}))?(/|/v1)?")
_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+(:\w{1,12})?")
_PLACEHOLDER = re.compile(r"\{[A-Za-z_]\w{0,23}\}")
_OWN_PORT = re.compile(r"([\d.]*:|localhost:)?\{port\}(:\d{1,5})?")


def words_of(name: str) -> list[str]:
    """--hfToken, HF_TOKEN and hf.token all give hf and token."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def is_credential(name: str) -> bool:
    """Whether a name says that it holds a secret. Many secrets have other names, so this can only ever hide more."""
    words = words_of(name)
    if any(word in CREDENTIAL or word.endswith(("key", "secret", "password")) for word in words):
        return True
    has_token = any(word.endswith("token") and word != "tiktoken" for word in words)
    return has_token and words[0] not in _COUNTS and words[-1] not in (*QUANTITY, "num")  # as in MAX_TOKEN_NUM


def is_harmless(name: str, value: str) -> bool:
    """`name` is the flag, variable or key that the value belongs to, or empty."""
    if value.lower() in ("", "true", "false"):
        return True
    if is_credential(name):
        return False
    value = value.replace("{checkout}/", "/")  # it stands for a folder
    if value.lower() in WORDS or any(shape.fullmatch(value) for shape in (_FEW_DIGITS, _PLACEHOLDER, _OWN_PORT, _FILE)):
        return True
    words = words_of(_SHORT_FLAGS.get(name, name)) or [""]
    if _NUMBERS.fullmatch(value) and (words[0] in _COUNTS or not QUANTITY.isdisjoint(words)):
        return True
    shapes = ((CHOICE, _IDENTIFIER), (PLACE, _PATH), (ADDRESS, _HOST), ({"repo"}, _REPOSITORY))
    is_qualified = words[-2:] == ["model", "id"] or (words[-1] == "name" and len(words) > 1)  # --served-model-name
    kind = words[-2] if is_qualified else words[-1]
    return any(kind in kinds and shape.fullmatch(value) for kinds, shape in shapes)

import itertools
import json
import random
import string

import pytest
from msgspec.structs import replace
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from workloads.catalog import open_workload
from workloads.definition import FileData
from workloads.parse import parse_data
from workloads.readers.columns import prompt_columns
from workloads.readers.formats import read_rows
from workloads.request import PromptForm, Selection
from workloads.tokenizer.overhead import expected_overhead
from workloads.tokenizer.template import chat_template
from workloads.workload import session_source

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' }}"
)
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content | trim }}</s>{% else %}{{ raise_exception('no such role') }}"
    "{% endif %}{% endfor %}"
)


def trained(tokenizer, alphabet):
    generator = random.Random(0)
    words = ["".join(generator.choices("aeioustnrl", k=generator.randint(2, 6))) for _ in range(400)]
    corpus = [" ".join(generator.choices(words, k=3)) for _ in range(3000)] + words * 10
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return trained(tokenizer, pre_tokenizers.ByteLevel.alphabet()), CHATML


def sentencepiece():
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trained(tokenizer, list(string.printable))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer, CHATML


def llama_2():
    """Without a pre-tokenizer, so that merges may run across words."""
    tokenizer, _ = sentencepiece()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer, INST


def glued_words():
    words = ["~" + "".join(letters) for letters in itertools.product("abcde", repeat=4)]
    tokens = [*SPECIAL, " ", "\n", *string.ascii_letters, *words]
    tokenizer = Tokenizer(models.WordLevel({token: id_ for id_, token in enumerate(tokens)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"~[a-z]{4}|[\s\S]"), "isolated")
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer, CHATML


@pytest.fixture(scope="session")
def tokenizer_files(tmp_path_factory):
    paths = {}
    for build in (byte_level, sentencepiece, llama_2, glued_words):
        folder = tmp_path_factory.mktemp(build.__name__)
        tokenizer, template = build()
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "bos_token": "<s>"}))
        paths[build.__name__] = str(folder / "tokenizer.json")
    return paths


@pytest.fixture
def tokenizer(tokenizer_files):
    return tokenizer_files["byte_level"]


@pytest.fixture(params=["byte_level", "sentencepiece", "llama_2", "glued_words", "SmolLM2"])
def any_tokenizer(request, tokenizer_files):
    return tokenizer_files.get(request.param) or request.getfixturevalue("smollm2_tokenizer")


@pytest.fixture(scope="session")
def smollm2_tokenizer():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_config.json")
        return hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    except OSError as error:
        pytest.skip(f"SmolLM2's tokenizer cannot be downloaded: {error}")


@pytest.fixture
def server_ids():
    """The ids that a server makes of a prompt."""
    loaded = {}

    def ids(path, prompt):
        tokenizer = loaded.get(path) or loaded.setdefault(path, Tokenizer.from_file(path))
        if isinstance(prompt, str):
            return tokenizer.encode(prompt).ids
        if isinstance(prompt[0], dict):
            return tokenizer.encode(chat_template(path)(prompt), add_special_tokens=False).ids
        return prompt

    return ids


@pytest.fixture
def sent(tokenizer):
    """The requests of a workload's first sessions, by default one for each row and in the file's order."""

    def holds_prompts(part):
        return isinstance(part, FileData) and any(prompt_columns(row, part) for _, row in read_rows(part))

    def requests(spec, count=None, kind=None, *, tokenizer=tokenizer, seed=1, stream="a", warmup=0, **selection):
        data = parse_data(spec)
        parts = [replace(part, order=part.order or "file") if holds_prompts(part) else part for part in data.parts]
        workload = open_workload(replace(data, parts=tuple(parts)), tokenizer, None)
        kind = kind or workload.forms[0]
        form = PromptForm(kind, expected_overhead(tokenizer, kind) if tokenizer else 0)
        source = session_source(workload, form, Selection(seed, stream, **selection), warmup)
        count = count or workload.rows or workload.trace_requests
        return [request.whole() for index in range(count) for request in source(index)]

    return requests


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes, or a list as JSON Lines, and gives the path."""

    def file(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return file


@pytest.fixture
def cache_hits():
    """What a perfect prefix cache holds of each sequence of ids when it arrives."""

    def hits(sequences):
        tree, found = {}, []
        for ids in sequences:
            node, known = tree, 0
            for id_ in ids:
                known += id_ in node
                node = node.setdefault(id_, {})
            found.append(known)
        return found

    return hits

"""What the step loop and the draft's process say to each other."""

import msgspec

from engines.llmeng.batch import Chunk
from engines.llmeng.config import ModelConfig
from engines.llmeng.messages import Refused
from engines.llmeng.settings import Settings


class Load(msgspec.Struct, tag=True, array_like=True):
    settings: Settings
    target: ModelConfig
    blocks: int  # in the model's cache


class Loaded(msgspec.Struct, tag=True, array_like=True):
    blocks: int  # how many of those the draft has room for


class Ask(msgspec.Struct, tag=True, array_like=True):
    reading: list[Chunk]  # text that the draft's cache lacks
    tails: list[tuple[Chunk, int]]  # a sequence's last two tokens, and how many guesses should follow
    continuing: set[int]  # the seats whose sequences have just had the draft's last guesses verified


class Guesses(msgspec.Struct, tag=True, array_like=True):
    tokens: list[list[int]]
    hits: int


Question = Load | Ask
Answer = Loaded | Refused | Guesses

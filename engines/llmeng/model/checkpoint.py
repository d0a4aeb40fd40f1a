"""Where weights come from: safetensors files, or a random generator."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engines.llmeng.config import read_json
from engines.llmeng.model.matrices import Source
from engines.llmeng.settings import StartError

BESIDE_VISION = re.compile(r"^(model\.)?language_model\.")  # Such a text model's names are a level deeper.
STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # as [experts, rows, columns]


class Cut(NamedTuple):
    """The slice of a matrix that one rank wants."""

    axis: int
    whole: int  # the size of that axis in the checkpoint
    start: int


class _Stored(NamedTuple):
    tensor: Any  # as safetensors opens it, unread
    shape: list[int]
    expert: int | None = None  # if `tensor` stacks all experts
    first_row: int = 0

    def read(self, part: tuple[slice, ...]) -> Tensor:
        if self.expert is None:
            return self.tensor[part]  # type: ignore[no-any-return]
        return self.tensor[self.expert, self.first_row : self.first_row + self.shape[0]][part]  # type: ignore[no-any-return]


def _tensors_in(tensor: Any, key: str) -> dict[str, _Stored]:
    """By the names that they have in a text model with a tensor for each expert."""
    name, shape = BESIDE_VISION.sub(r"\1", key), tensor.get_shape()
    layer, _, stack = name.rpartition(".experts.")
    if stack not in STACKED or len(shape) != 3:
        return {name: _Stored(tensor, shape)}
    rows = shape[1] // len(STACKED[stack])
    return {
        f"{layer}.experts.{expert}.{part}.weight": _Stored(tensor, [rows, shape[2]], expert, index * rows)
        for expert in range(shape[0])
        for index, part in enumerate(STACKED[stack])
    }


class Checkpoint:
    """A `Source` that reads safetensors. `cuts` names the modules of which only a slice is wanted."""

    def __init__(self, folder: Path, cuts: Mapping[str, Cut] | None = None) -> None:
        self._folder = folder
        self._cuts = cuts or {}
        self._stored: dict[str, _Stored] = {}
        shards = read_json(folder / "model.safetensors.index.json").get("weight_map")
        names = sorted({str(name) for name in shards.values()}) if isinstance(shards, dict) else ["model.safetensors"]
        for name in names:
            try:
                file: Any = safe_open(folder / name, "pt")
            except (OSError, SafetensorError) as error:
                raise StartError(f"cannot read {folder / name}: {error}; fetch it, or pass --dummy-weights") from error
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                self._stored |= _tensors_in(file.get_slice(key), key)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __call__(self, name: str, tensor: Tensor) -> None:
        shape, part = self.locate(name, tensor)
        stored = self._open(name, shape)
        if stored.tensor.get_dtype().startswith("F8") and tensor.itemsize > 1:
            raise StartError(
                f"{name} is stored in FP8; that needs a weight_scale_inv beside it and an fp8 quantization_config, "
                "and cannot be served for the embedding, the head or a router"
            )
        tensor.copy_(stored.read(part))

    def locate(self, name: str, tensor: Tensor) -> tuple[list[int], tuple[slice, ...]]:
        """The shape that `name` must have in the checkpoint, and which part of it belongs in `tensor`."""
        shape, part = list(tensor.shape), [slice(None)] * tensor.ndim
        if cut := self._cuts.get(name.split(".")[-2]):
            part[cut.axis], shape[cut.axis] = slice(cut.start, cut.start + shape[cut.axis]), cut.whole
        return shape, tuple(part)

    def whole(self, name: str, shape: list[int]) -> Tensor:
        """Uncut, and in the type in which it is stored."""
        return self._open(name, shape).read((slice(None),))

    def _open(self, name: str, shape: list[int]) -> _Stored:
        if name not in self._stored:
            raise StartError(f"the checkpoint in {self._folder} lacks {name}")
        stored = self._stored[name]
        if stored.shape != shape:
            raise StartError(f"{name} is {stored.shape}, but config.json makes it {shape}")
        return stored


def random_source(device: str) -> Source:
    """The same weights at every start, scaled so that activations have the size that a trained model's have."""
    generator = torch.Generator(device).manual_seed(0)

    def fill(name: str, tensor: Tensor) -> None:
        mean, deviation = (1.0, 0.1) if tensor.ndim == 1 else (0.0, tensor.shape[1] ** -0.5)
        tensor.normal_(mean, deviation, generator=generator)

    return fill

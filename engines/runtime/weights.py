"""A checkpoint's tensors by name."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from parley.engines.runtime import model_files
from parley.engines.types import SetupError


class Weights:
    """Each read opens its file anew, so that gigabytes of mapped pages never pile up beside the packed copy."""

    def __init__(self, files: dict[str, Path], prefix: str = "") -> None:
        self._files = files  # by the full name of each tensor
        self._prefix = prefix

    @classmethod
    def open(cls, folder: Path) -> "Weights":
        return cls({name: path for path in model_files.weight_files(folder) for name in _names_in(path)})

    @property
    def names(self) -> Collection[str]:
        """The full names of all the checkpoint's tensors."""
        return self._files.keys()

    def __truediv__(self, name: str) -> "Weights":
        """The weights of a submodule, as in `weights / "encoder"`."""
        return Weights(self._files, f"{self._prefix}{name}.")

    def has(self, name: str) -> bool:
        return self._prefix + name in self._files

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.mapped(name).to(torch.float32, copy=True)

    def mapped(self, name: str) -> torch.Tensor:
        """As it is stored. Only the part that is read takes memory, until the tensor is dropped."""
        name = self._prefix + name
        if name not in self._files:
            raise SetupError(f"its weights lack the tensor {name}")
        path = self._files[name]
        if path.suffix != ".safetensors":
            return _unpickled(path)[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def array(self, name: str) -> np.ndarray:
        return self[name].numpy()

    def bias(self) -> torch.Tensor | None:
        return self["bias"] if self.has("bias") else None


def _names_in(path: Path) -> Collection[str]:
    try:
        return safe_open(path, "pt").offset_keys() if path.suffix == ".safetensors" else list(_unpickled(path))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise SetupError(f"{path} cannot be read ({error})") from None


def _unpickled(path: Path) -> dict[str, torch.Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)

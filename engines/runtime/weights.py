"""A checkpoint's tensors by name."""

import pickle
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from parley.engines.runtime import model_files
from parley.engines.types import SetupError


class Weights:
    """Each read opens its file anew, so that gigabytes of mapped pages never pile up beside the packed copy."""

    def __init__(self, files: Mapping[str, Path | torch.Tensor], prefix: str = "") -> None:
        self._files = files  # by the full name of each tensor. A pickle is read only whole, so its tensors are here
        self._prefix = prefix

    @classmethod
    def open(cls, folder: Path) -> "Weights":
        return cls({name: at for path in model_files.weight_files(folder) for name, at in _contents(path).items()})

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
        if isinstance(path, torch.Tensor):
            return path
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def array(self, name: str) -> np.ndarray:
        return self[name].numpy()

    def bias(self) -> torch.Tensor | None:
        return self["bias"] if self.has("bias") else None


def _contents(path: Path) -> Mapping[str, Path | torch.Tensor]:
    try:
        if path.suffix == ".safetensors":
            return dict.fromkeys(safe_open(path, "pt").offset_keys(), path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (OSError, EOFError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise SetupError(f"{path} cannot be read ({error})") from None

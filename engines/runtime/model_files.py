"""Which of a repository's files make a model, and whether a folder holds them all."""

import fnmatch
import json
from collections.abc import Collection
from pathlib import Path

from parley.engines.types import SetupError

# A model may load without these, but with other tokens or another chat template than its publisher gave it.
SETTINGS = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
# Each in order of preference: one is enough.
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_WHOLE_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_VOCABULARIES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")
_FEATURES = ("processor_config.json", "preprocessor_config.json")


def to_download(listing: Collection[str]) -> list[str]:
    """Repositories often hold the same model again in other formats, which are left out."""
    names = [name for name in listing if "/" not in name and not name.startswith("consolidated")]
    if "tokenizer.json" in names and "tekken.json" in names:
        names.remove("tekken.json")
    small = [name for pattern in _SMALL_FILES for name in fnmatch.filter(names, pattern)]
    formats = (fnmatch.filter(names, pattern) for pattern in _WEIGHTS)
    return small + next(filter(None, formats), [])


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers would read: a folder may hold other formats, and leftovers, beside them."""
    for whole in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{whole}.index.json"
        if (folder / whole).is_file():
            return [folder / whole]
        if index.is_file():
            shards = [folder / shard for shard in sorted(_shards(index))]
            if lacking := [shard.name for shard in shards if not shard.is_file()]:
                raise SetupError(f"{folder} lacks {lacking[0]}")
            return shards
    if others := sorted(folder.glob("*.safetensors")):
        return others
    raise SetupError(f"{folder} has no safetensors or PyTorch weights")


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file()


def missing(folder: Path, listing: Collection[str], is_speech: bool) -> list[str]:
    """What the folder lacks. `listing` is the repository's, or empty if unknown."""
    present = {path.name for path in folder.iterdir() if path.is_file()}
    lacking = _missing_weights(folder, present)
    if is_adapter(folder):
        return lacking
    if "config.json" not in present:
        return ["config.json", *lacking]
    lacking += [name for name in SETTINGS if name in listing and name not in present]
    lacking += _missing_vocabulary(folder, present, listing)
    if is_speech and present.isdisjoint(_FEATURES):
        lacking += [name for name in _FEATURES if name in listing or not listing][-1:]
    return list(dict.fromkeys(lacking))


def _missing_weights(folder: Path, present: set[str]) -> list[str]:
    if not present.isdisjoint(_WHOLE_WEIGHTS):
        return []
    absent = [sorted(_shards(folder / index) - present) for index in _INDEXES if index in present]
    return min(absent, key=len, default=["its safetensors or PyTorch weights"])


def _shards(index: Path) -> set[str]:
    try:
        return set(json.loads(index.read_bytes())["weight_map"].values())
    except (ValueError, KeyError):
        return {f"a readable {index.name}"}


def _missing_vocabulary(folder: Path, present: set[str], listing: Collection[str]) -> list[str]:
    held = next((name for name in _VOCABULARIES if name in present), None)
    offered = next((name for name in _VOCABULARIES if name in listing), None)
    if held is None:
        return [offered or "tokenizer.json"] if offered or not listing else []
    if held == "vocab.json" and "merges.txt" not in present and _needs_merges(folder):
        return ["merges.txt"]
    return []


def _needs_merges(folder: Path) -> bool:
    """Only wav2vec2's vocabulary, which is single letters, stands alone."""
    return json.loads((folder / "config.json").read_bytes()).get("model_type") != "wav2vec2"

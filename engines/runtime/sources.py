"""Finding a model's files: in a folder, in the hub's cache, or on the hub."""

import contextlib
import glob
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.file_download import repo_folder_name

from parley.engines.runtime import model_files
from parley.engines.types import ModelSpec, SetupError, SpeechModelSpec, TextModelSpec, nearest

logger = logging.getLogger("parley")

RECOGNISERS = (
    "parakeet_tdt",
    "parakeet_rnnt",
    "parakeet_ctc",
    "nemotron_asr_streaming",
    "nemotron3_5_asr",
    "wav2vec2",
    "whisper",
)
TESTED_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "facebook/wav2vec2-base-960h",
    "nvidia/parakeet-ctc-0.6b",
    "nvidia/parakeet-tdt-0.6b-v3",
    "onnx-community/Kokoro-82M-v1.0-ONNX",
    "openai/whisper-base",
    "rhasspy/piper-voices",
)
# The hub's client lets its HTTP library's errors through, and its Xet downloader raises RuntimeError.
_HUB_ERRORS = OSError, httpx2.HTTPError, httpx2.InvalidURL, RuntimeError
HUB_TIMEOUT_SECONDS = 10
PROGRESS_SECONDS = 5


def check(spec: ModelSpec) -> None:
    """This is quick, so it comes before anything loads."""
    if not isinstance(spec, TextModelSpec):
        read_config(spec)
        return
    if not spec.fetched_by_vllm:
        read_config(spec)
    if spec.draft:
        read_config(spec.draft)
    for name, source in spec.adapters.items():
        _find_config(ModelSpec(name=f"{spec.name}.adapters.{name}", source=source), "adapter_config.json")


def read_config(spec: ModelSpec) -> dict[str, Any]:
    """The model's `config.json`, checked against its task."""
    path = _find_config(spec)
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise _refuse(spec, f"{path} is not valid JSON ({error})") from None
    kind = config.get("model_type") if isinstance(config, dict) else None
    if isinstance(spec, SpeechModelSpec) and kind not in RECOGNISERS:
        raise _refuse(spec, f"{spec.source!r} is a {kind} model, and `transcribe` takes {', '.join(RECOGNISERS)}")
    if not isinstance(spec, SpeechModelSpec) and kind in RECOGNISERS:
        raise _refuse(spec, f"{spec.source!r} is a speech model: use `task: transcribe`")
    return config


def fetch(spec: ModelSpec) -> Path:
    """The folder that holds the model. The hub is asked only for what the cache lacks."""
    folder = Path(spec.source).expanduser()
    if folder.is_dir():
        return folder
    cached = folder_at_hand(spec)
    if cached is None or _lacking(spec, cached):
        return _download(spec, spec.revision)
    if not hub.is_offline_mode() and _may_lack_settings(spec, cached):
        try:
            return _download(spec, cached.name)  # that very commit, or newer weights might come
        except SetupError as error:
            logger.warning("%s It is served from the cache, which may lack some of its settings.", error)
    return cached


def folder_at_hand(spec: ModelSpec) -> Path | None:
    """Where the model's files are on this machine, whole or not."""
    folder = Path(spec.source).expanduser()
    if folder.is_dir():
        return folder
    if "://" in spec.source:
        return None
    for file in ("config.json", "adapter_config.json", "params.json"):
        found = hub.try_to_load_from_cache(spec.source, file, revision=spec.revision)
        if isinstance(found, str):
            return Path(found).parent
    return None


def is_folder(spec: ModelSpec) -> bool:
    """Raises SetupError if its source is written as one, and there is none."""
    try:
        folder = Path(spec.source).expanduser()
    except RuntimeError:
        raise _refuse(spec, f"there is no folder {spec.source!r}") from None
    if not folder.is_dir() and (folder.is_absolute() or spec.source.startswith(".")):
        raise _refuse(spec, f"there is no folder {spec.source!r}")
    return folder.is_dir()


def snapshot_at_hand(spec: ModelSpec) -> Path | None:
    """`folder_at_hand`, for a repository that has no file of a fixed name."""
    if is_folder(spec):
        return Path(spec.source).expanduser()
    try:
        return Path(
            hub.snapshot_download(spec.source, revision=spec.revision, allow_patterns=[], local_files_only=True)
        )
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None


def list_files(spec: ModelSpec) -> set[str]:
    """Of a repository on the hub."""
    with _explaining_hub_errors(spec):
        return set(hub.list_repo_files(spec.source, revision=spec.revision))


def fetch_files(spec: ModelSpec, names: list[str]) -> Path:
    """The folder that holds them. The hub is asked only if the cache lacks one."""
    folder = snapshot_at_hand(spec)
    if folder and all((folder / name).is_file() for name in names):
        return folder
    patterns = [glob.escape(name) for name in names]
    try:
        with _reporting_download(spec):
            return Path(hub.snapshot_download(spec.source, revision=spec.revision, allow_patterns=patterns))
    except _HUB_ERRORS as error:
        raise _refuse(spec, f"{spec.source!r} could not be downloaded ({_cause(error)})") from None


@contextlib.contextmanager
def reporting(activity: str, progress: Callable[[], str] | None = None) -> Iterator[None]:
    """Log a line every few seconds while something slow goes on."""
    began = time.monotonic()
    finished = threading.Event()

    def report() -> None:
        while not finished.wait(PROGRESS_SECONDS):
            with contextlib.suppress(FileNotFoundError):  # a download renames its file as it ends
                seconds = time.monotonic() - began
                detail = f", {progress()}" if progress else ""
                logger.info("%s: %.0f s%s", activity, seconds, detail)

    logger.info("%s", activity)
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _reporting_download(spec: ModelSpec) -> contextlib.AbstractContextManager[None]:
    blobs = Path(hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=spec.source, repo_type="model"), "blobs")

    def progress() -> str:
        return f"{sum(path.stat().st_size for path in blobs.glob('*')) / 1e6:,.0f} MB so far"

    return reporting(f"Downloading {spec.source}", progress)


def _download(spec: ModelSpec, revision: str | None) -> Path:
    try:
        with _reporting_download(spec):
            commit = hub.model_info(spec.source, revision=revision, timeout=HUB_TIMEOUT_SECONDS).sha
            wanted = model_files.to_download(hub.list_repo_files(spec.source, revision=commit))
            folder = Path(hub.snapshot_download(spec.source, revision=revision, allow_patterns=wanted))
    except _HUB_ERRORS as error:
        cached = folder_at_hand(spec)
        lacking = _lacking(spec, cached) if cached else []
        state = f", and the cache lacks {_some(lacking)}" if lacking else ""
        raise _refuse(spec, f"{spec.source!r} could not be downloaded ({_cause(error)}){state}") from None
    if lacking := _lacking(spec, folder):
        raise _refuse(spec, f"{spec.source!r} lacks {_some(lacking)}")
    return folder


def _cause(error: Exception) -> str:
    return str(error.__cause__ or error).partition("\n")[0] or type(error).__name__


def _lacking(spec: ModelSpec, folder: Path) -> list[str]:
    """Files without which the model would not load, or would behave otherwise."""
    return model_files.missing(folder, _listing(spec, folder) or (), is_speech=isinstance(spec, SpeechModelSpec))


def _may_lack_settings(spec: ModelSpec, folder: Path) -> bool:
    """Whether the repository may have a file that a model can do without, and that the cache has never looked for."""
    if _listing(spec, folder) is not None or model_files.is_adapter(folder):
        return False
    answers = (hub.try_to_load_from_cache(spec.source, name, revision=folder.name) for name in model_files.SETTINGS)
    return None in answers


def _listing(spec: ModelSpec, folder: Path) -> list[str] | None:
    """The names of the repository's files, if the cache knows them."""
    try:
        return [file.path for file in hub.get_cached_repo_tree(spec.source, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _find_config(spec: ModelSpec, file: str = "config.json") -> Path:
    try:
        folder = Path(spec.source).expanduser()
    except RuntimeError:
        raise _refuse(spec, f"there is no folder {spec.source!r}") from None
    if (folder / file).is_file():
        return folder / file
    if folder.is_dir():
        raise _refuse(spec, f"the folder {spec.source!r} has no {file}")
    if folder.is_absolute() or spec.source.startswith("."):
        siblings = [str(path.parent) for path in folder.parent.glob(f"*/{file}")]
        raise _refuse(spec, f"there is no folder {spec.source!r}", nearest(str(folder), siblings))
    with _explaining_hub_errors(spec):
        found = hub.try_to_load_from_cache(spec.source, file, revision=spec.revision)
        return Path(found if isinstance(found, str) else hub.hf_hub_download(spec.source, file, revision=spec.revision))


@contextlib.contextmanager
def _explaining_hub_errors(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except errors.RevisionNotFoundError:
        raise _refuse(spec, f"{spec.source!r} has no revision {spec.revision!r}") from None
    except errors.GatedRepoError:
        raise _refuse(spec, f"{spec.source!r} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except (*_HUB_ERRORS, errors.HFValidationError) as error:
        known = {*TESTED_MODELS, *_cached_models()}
        name = repr(spec.source) + (f" at revision {spec.revision!r}" if spec.revision else "")
        where = (
            "HF_HUB_OFFLINE is set" if hub.is_offline_mode() else f"the hub did not give it ({type(error).__name__})"
        )
        suggestion = None if spec.source in known else nearest(spec.source, known, cutoff=0.6)
        raise _refuse(spec, f"{name} is not a folder or in the cache, and {where}", suggestion) from None


def _cached_models() -> list[str]:
    snapshots = Path(hub.constants.HF_HUB_CACHE).glob("models--*/snapshots")
    return [path.parent.name.removeprefix("models--").replace("--", "/") for path in snapshots]


def _refuse(spec: ModelSpec, problem: str, suggestion: str | None = None) -> SetupError:
    hint = f" Did you mean {suggestion!r}?" if suggestion else ""
    return SetupError(f"models.{spec.name}.source: {problem}.{hint}")

"""Reads a Triton model repository, and says what each of its models becomes in Parley's settings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf import text_format

from parley.app.api.triton.protocol import message
from parley.app.options.text import MAX_CHOICES
from parley.app.options.validation import shown
from parley.app.settings import TOKENS_MODEL, Limits
from parley.engines.types import SetupError

MAX_BYTES = 1 << 20
_QUOTED_OR_BARE_LIST = re.compile(r"""("(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|#.*)|(?<=\w)\s*\[""")
_TRANSLATED = {"name", "platform", "backend", "input", "output", "parameters", "model_transaction_policy"}
_TRANSLATED |= {"sequence_batching", "ensemble_scheduling"}
_VLLM_SETTINGS = {
    "model": "source",
    "revision": "revision",
    "max_model_len": "context_length",
    "tensor_parallel_size": "tensor_parallel_size",
    "enable_prefix_caching": "prefix_cache",
}
# They mean the same in Parley's vLLM. Others may be gone from it, or be Parley's own to set.
_VLLM_ARGUMENTS = (
    *("dtype", "quantization", "kv_cache_dtype", "enforce_eager", "gpu_memory_utilization", "max_num_seqs"),
    *("max_num_batched_tokens", "tokenizer", "trust_remote_code", "load_format"),
)


@dataclass(slots=True)
class Imported:
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # only the vLLM backend's have a `source` yet
    limits: dict[str, int] = field(default_factory=dict)
    unloadable: dict[str, str] = field(default_factory=dict)  # by model: what it had in place of a source
    left_out: list[str] = field(default_factory=list)


class _Model:
    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        # The colon before a list is optional, but without it the parser cannot skip a field that it does not know.
        text = _QUOTED_OR_BARE_LIST.sub(lambda match: match[1] or f":{match[0]}", _read(path))
        try:
            self.config = text_format.Merge(text, message("ModelConfig")(), allow_unknown_field=True)
        except (text_format.ParseError, RecursionError) as error:
            hint = " Fill in its ${...} templates first." if "${" in str(error) else ""
            raise SetupError(f"{path}:{str(error)[:300].rstrip('.')}.{hint}") from None
        self.name = self.config.name or self.folder.name
        self.inputs = {each.name: each for each in self.config.input}
        given = {key: value.string_value.strip() for key, value in self.config.parameters.items()}
        self._unread = {key: value for key, value in given.items() if value and not value.startswith("${")}

    @property
    def unsupported(self) -> str:
        return f"the backend {shown(self.config.backend or self.config.platform)} is unsupported"

    def take(self, parameter: str) -> str | None:
        """A parameter's value. Those that are never taken are reported as left out."""
        return self._unread.pop(parameter, None)

    def left_out(self) -> Iterator[str]:
        fields = [each.name for each, _ in self.config.ListFields() if each.name not in _TRANSLATED]
        names = fields + [f"parameters.{key}" for key in sorted(self._unread)]
        if names:
            yield f"{self.name}: {', '.join(names)}"

    def find(self, named: str) -> Path | None:
        """The path was written for Triton's container, so its longest tail that exists near the model will do."""
        parts = Path(named).parts
        for start in range(len(parts)):
            for root in (self.folder, self.folder / "1", self.folder / "conf", *self.folder.parents[:2]):
                path = root.joinpath(*parts[start:])
                if path.is_file():
                    return path
        return None


def read_repository(folder: Path) -> Imported:
    folder = folder.resolve()
    paths = sorted(folder.glob("*/config.pbtxt")) or list(folder.glob("config.pbtxt"))
    if not paths:
        raise SetupError(f"{folder} is not a model repository: none of its folders has a config.pbtxt.")
    models = {model.name: model for model in map(_Model, paths)}
    imported = Imported()
    used: set[str] = set()
    for model in models.values():
        if "WAV_DATA" in model.inputs:
            _import_kaldi(model, imported)
            used.add(model.name)
        elif model.config.backend == "vllm":
            _import_vllm(model, imported)
            used.add(model.name)
        elif {"WAV", "TEXT_PREFIX"} <= model.inputs.keys():
            imported.models[model.name] = {"task": "transcribe", "triton_backend": "whisper"}
            imported.unloadable[model.name] = "Whisper's TensorRT engines"
            used.add(model.name)
        elif _is_whispers_decoder(model, models):
            used.add(model.name)
        elif "input_ids" in model.inputs and "request_output_len" in model.inputs:
            used |= _import_tensorrt(model, models, imported)
    for model in models.values():
        if model.name not in used and "text_input" in model.inputs:
            imported.models[model.name] = {"task": "generate"}
            imported.unloadable[model.name] = f"Its backend, {shown(model.config.backend or model.config.platform)},"
        elif model.name not in used:
            imported.left_out.append(f"{model.name}: the whole model, since {model.unsupported}")
            continue
        imported.left_out += model.left_out()
    if not imported.models:
        causes = "; ".join(f"in {model.name}, {model.unsupported}" for model in list(models.values())[:10])
        raise SetupError(f"{folder} has no model that generates text or transcribes speech: {causes}.")
    return imported


def _import_vllm(model: _Model, imported: Imported) -> None:
    """Its arguments are in `model.json`, in the folder of its latest version."""
    paths = sorted(model.folder.glob("[0-9]*/model.json"), key=lambda path: path.parent.name.zfill(9))
    if not paths:
        raise SetupError(f"{model.folder} has the vLLM backend, and no model.json in a version's folder.")
    try:
        arguments = msgspec.json.decode(_read(paths[-1]), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise SetupError(f"{paths[-1]} is not a JSON object: {error}.") from None
    settings = {ours: arguments.pop(theirs) for theirs, ours in _VLLM_SETTINGS.items() if theirs in arguments}
    passed_on = {name: arguments.pop(name) for name in _VLLM_ARGUMENTS if name in arguments}
    imported.models[model.name] = {"task": "generate", "triton_backend": "vllm"} | settings
    if passed_on:
        imported.models[model.name]["vllm"] = passed_on
    if arguments:
        imported.left_out.append(f"{model.name}'s model.json: {', '.join(arguments)}")
    if "source" not in settings:
        imported.unloadable[model.name] = "A model.json without `model`"


def _is_whispers_decoder(model: _Model, models: dict[str, _Model]) -> bool:
    """It has the inner text model's configuration, and only Whisper's script calls it."""
    callers = {name for other in models.values() for name in other.inputs} & {"WAV", "text_input"}
    return "request_output_len" in model.inputs and callers == {"WAV"}


def _import_kaldi(model: _Model, imported: Imported) -> None:
    sequences = model.config.sequence_batching
    settings: dict[str, Any] = {"task": "transcribe", "sample_rate": _sample_rate(model, imported.left_out)}
    dims = model.inputs["WAV_DATA"].dims
    if dims and dims[0] > 0:
        settings["chunk_samples"] = dims[0]
    if sequences.max_sequence_idle_microseconds:
        settings["idle_seconds"] = sequences.max_sequence_idle_microseconds / 1e6
    named = model.take("word_syms_rxfilename")
    if named:
        words = model.find(named)
        if words:
            settings["words"] = str(words)
        else:
            imported.left_out.append(f"{model.name}: {named} was not found. To keep your word ids, set `words`")
    max_sequences = sequences.oldest.max_candidate_sequences
    if max_sequences:
        imported.limits["sequences"] = imported.limits.get("sequences", 0) + max_sequences
    imported.models[model.name] = settings
    imported.unloadable[model.name] = f"Kaldi's {Path(model.take('nnet3_rxfilename') or 'final.mdl').name}"


def _sample_rate(model: _Model, left_out: list[str]) -> int:
    named = model.take("mfcc_filename") or model.take("config_filename") or "mfcc.conf"
    options = _kaldi_options(model, named)
    if options and "mfcc-config" in options:
        named = options["mfcc-config"]
        options = _kaldi_options(model, named)
    if options is None:
        left_out.append(f"{model.name}: {named} was not found, so check `sample_rate`: 16000 is only Kaldi's default")
    rate = (options or {}).get("sample-frequency", "16000")
    if not re.fullmatch(r"[0-9]{1,6}(\.0*)?", rate):
        raise SetupError(f"{named}: --sample-frequency should be a whole number, not {shown(rate)}.")
    return int(float(rate))


def _kaldi_options(model: _Model, named: str) -> dict[str, str] | None:
    path = model.find(named)
    if not path:
        return None
    options = re.findall(r"^\s*--([\w-]+)=([^#\s]*)", _read(path), re.MULTILINE)
    return {name.replace("_", "-").lower(): value for name, value in options}


def _import_tensorrt(inner: _Model, models: dict[str, _Model], imported: Imported) -> set[str]:
    """The inner model, the ensembles and scripts that call it, and their tokenizers become one. Returns their names."""
    outer = []
    helpers = {"preprocessing", "postprocessing"}
    for model in models.values():
        steps = {step.model_name for step in model.config.ensemble_scheduling.step}
        calls_inner = inner.name in steps if steps else inner.name == _called_by_script(model)
        if "text_input" in model.inputs and calls_inner:
            model.take("tensorrt_llm_model_name")
            outer.append(model.name)
            helpers |= steps

    excludes = (inner.take("exclude_input_in_output") or "").lower() in ("true", "1", "on", "yes")
    settings: dict[str, Any] = {"task": "generate", "aliases": outer, "exclude_input_in_output": excludes}
    width = inner.take("max_beam_width")
    if width:
        if not width.isdecimal() or not 1 <= int(width[:9]) <= MAX_CHOICES:
            imported.left_out.append(f"{inner.name}: max_beam_width {shown(width)}, since the limit is {MAX_CHOICES}")
        else:
            settings["max_beam_width"] = int(width)
    if inner.config.max_batch_size > imported.limits.get("requests", Limits().requests):
        imported.limits["requests"] = inner.config.max_batch_size
    helpers &= models.keys()
    tokenizers = [models[name].take("tokenizer_dir") for name in sorted(helpers)]
    tokenizer = next(filter(None, tokenizers), None)
    imported.models[inner.name] = settings
    imported.unloadable[inner.name] = "A TensorRT engine" + (f" (its tokenizer is {tokenizer})" if tokenizer else "")
    return {inner.name, *outer, *helpers}


def _called_by_script(model: _Model) -> str | None:
    """The model that a Python model such as `tensorrt_llm_bls` calls."""
    if model.config.backend != "python":
        return None
    parameter = model.config.parameters.get("tensorrt_llm_model_name")
    return parameter.string_value if parameter and "${" not in parameter.string_value else TOKENS_MODEL


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SetupError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"{path} cannot be read as UTF-8 text: {error}.") from None

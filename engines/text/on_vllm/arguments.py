"""The arguments that vLLM starts with."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs

from parley.engines.types import SetupError, TextModelSpec, nearest

ADAPTERS_PER_BATCH = 8
MAX_LOGPROBS = 64  # twice the widest beam
# vLLM steps in a process of its own and cannot pause, so this is what bounds the wait of live speech.
STEP_TOKENS_BESIDE_SPEECH = 1024
# Its default on a large GPU is 1,024, for which its sampler's buffers and graphs would take speech's headroom.
MAX_SEQUENCES_BESIDE_SPEECH = 256
GUESSES = 4  # for each reply in a step of speculation
SHARED_MEMORY = Path("/dev/shm")
SHARED_MEMORY_PER_GPU = 512 << 20

_RESERVED = {
    "model": "use the model's `source`",
    "revision": "use the model's `revision`",
    "tensor_parallel_size": "use the model's own `tensor_parallel_size`",
    "enable_prefix_caching": "use the model's `prefix_cache`",
    "data_parallel_size": "use `replicas`",
    "pipeline_parallel_size": "a worker's GPUs are on one node; use `tensor_parallel_size`",
    "distributed_executor_backend": "vLLM's Ray executor does not run reliably inside Serve",
    "structured_outputs_config": "guides need the same grammar library on both engines",
    "logprobs_mode": "beams need the model's own log-probabilities",
    "skip_tokenizer_init": "guides need the tokenizer",
}


def check(spec: TextModelSpec) -> None:
    """What can be known before anything loads."""
    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    for key in spec.vllm:
        if key in _RESERVED:
            raise SetupError(f"Parley sets `vllm.{key}` itself: {_RESERVED[key]}")
        if key not in known:
            raise SetupError(f"vLLM has no argument {key!r}; the nearest is {nearest(key, known - _RESERVED.keys())!r}")
    if spec.speculation.get("lookup") and spec.draft:
        raise SetupError("vLLM speculates in one way at a time: keep `speculation.lookup` or `speculation.draft`")
    if (spec.speculation.get("lookup") or spec.draft) and "speculative_config" in spec.vllm:
        raise SetupError("`speculation` and `vllm.speculative_config` set the same thing: keep one")
    if spec.tensor_parallel_size > 1:
        needed = spec.tensor_parallel_size * SHARED_MEMORY_PER_GPU
        free = shutil.disk_usage(SHARED_MEMORY).free
        if free < needed:
            raise SetupError(
                f"tensor parallelism over {spec.tensor_parallel_size} GPUs needs {needed >> 20} MiB of shared memory, "
                f"and {SHARED_MEMORY} has {free >> 20} MiB free (raise Docker's --shm-size, or mount a Memory emptyDir)"
            )


def for_adapters(folders: list[Path]) -> dict[str, Any]:
    if not folders:
        return {}
    configs = [json.loads((folder / "adapter_config.json").read_bytes()) for folder in folders]
    rank = max(rank for config in configs for rank in (config["r"], *(config.get("rank_pattern") or {}).values()))
    # One slot more than is needed: on a CPU, vLLM gives a request without an adapter whatever is in the last one.
    slots = min(len(folders), ADAPTERS_PER_BATCH) + 1
    return {
        "enable_lora": True,
        "max_loras": slots,
        "max_cpu_loras": max(slots, len(folders)),
        "max_lora_rank": max(8, 1 << (rank - 1).bit_length()),
    }


def for_speculation(lookup: bool, draft: Path | None, on_gpu: bool) -> dict[str, Any]:
    if draft:
        method: dict[str, Any] = {"method": "draft_model", "model": str(draft)}
    elif lookup:  # with plain `ngram`, vLLM would stop overlapping its steps
        method = {"method": "ngram_gpu" if on_gpu else "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 8}
    else:
        return {}
    return {"speculative_config": method | {"num_speculative_tokens": GUESSES}}


def for_cpu() -> dict[str, Any]:
    return {"worker_extension_cls": "parley.engines.text.on_vllm.cpu_draws.CpuDraws"}


def for_gpu(memory_share: float) -> dict[str, Any]:
    return {"gpu_memory_utilization": memory_share, "max_model_len": -1}  # -1: the longest context that fits


def engine_arguments(spec: TextModelSpec, model: str, beside_speech: bool, derived: dict[str, Any]) -> dict[str, Any]:
    """The model's settings win over `derived`, and its `vllm` over both."""
    step_tokens = spec.step_tokens or (STEP_TOKENS_BESIDE_SPEECH if beside_speech else None)
    own_scheduling = spec.vllm.keys() & {"scheduler_cls", "scheduling_policy"}
    suggested = {
        "max_model_len": spec.context_length,
        "max_num_batched_tokens": step_tokens,
        "max_num_seqs": _max_sequences(spec, step_tokens) if beside_speech else None,
        "kv_cache_memory_bytes": spec.kv_cache_mb and spec.kv_cache_mb << 20,
        "generation_config": "vllm",  # or a model's own file would change the defaults of options
        "tokenizer_mode": "hf",
        "scheduling_policy": "priority",
        "scheduler_cls": None if own_scheduling else "parley.engines.text.on_vllm.scheduler.create",
        "language_model_only": True,  # or a model that also sees would load and profile its vision tower
        "disable_log_stats": True,
    }
    fixed = {
        "model": model,
        "revision": None if Path(model).is_dir() else spec.revision,
        "tensor_parallel_size": spec.tensor_parallel_size,
        "distributed_executor_backend": "mp" if spec.tensor_parallel_size > 1 else "uni",
        "enable_prefix_caching": spec.prefix_cache,
        "max_logprobs": max(MAX_LOGPROBS, spec.vllm.get("max_logprobs", 0)),
    }
    return derived | {key: value for key, value in suggested.items() if value is not None} | spec.vllm | fixed


def _max_sequences(spec: TextModelSpec, step_tokens: int | None) -> int:
    """vLLM refuses more sequences than a step has tokens."""
    tokens = spec.vllm.get("max_num_batched_tokens") or step_tokens or MAX_SEQUENCES_BESIDE_SPEECH
    return min(MAX_SEQUENCES_BESIDE_SPEECH, tokens)

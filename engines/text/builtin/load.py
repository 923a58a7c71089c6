"""Builds the built-in text engine for a model and a device."""

import logging
import math
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from parley.engines.interface import Emit
from parley.engines.runtime import sources
from parley.engines.runtime.compute import ComputeThread, finish
from parley.engines.runtime.devices import half_precision
from parley.engines.text.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from parley.engines.text.builtin import cache_size
from parley.engines.text.builtin.batcher import Batcher, TextJob
from parley.engines.text.builtin.draft import Draft
from parley.engines.text.builtin.engine import BuiltinEngine
from parley.engines.text.builtin.groups import Chunk, Group
from parley.engines.text.builtin.model import Model
from parley.engines.text.builtin.scheduler import Scheduler
from parley.engines.text.builtin.speculation import Speculator
from parley.engines.text.builtin.step_cost import StepCost
from parley.engines.text.builtin.torch_model import TorchModel
from parley.engines.text.plan import Planner
from parley.engines.text.sampling import Picker
from parley.engines.text.vocabulary import Vocabulary
from parley.engines.types import ModelSpec, Precision, SetupError, TextModelSpec

logger = logging.getLogger("parley")

STEP_TOKENS = {"cpu": 256, "cuda": 2048}


class _DraftModel(NamedTuple):
    model: Model
    context_length: int
    vocabulary_size: int


def load_text_engine(
    spec: TextModelSpec, folder: Path, device: torch.device, use_kernels: bool, compute: ComputeThread, emit: Emit
) -> BuiltinEngine:
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    context_length = context_length_of(spec, config)
    model = load_model(folder, device, use_kernels, context_length, spec.precision(auto=Precision.FLOAT))
    vocabulary = Vocabulary(folder, config.vocab_size, spec.chat_template)
    draft = _load_draft(spec.draft, vocabulary, device, use_kernels, context_length) if spec.draft else None

    models = [model, draft.model] if draft else [model]
    pool = _allocate_cache(spec, models, device, context_length)
    context_length = min(context_length, pool.size * BLOCK_TOKENS)
    # The kernels compile on their first call, which should not be a user's.
    warm_up = Chunk(Group(None, [], 1), 0, tokens=[0], start=0, blocks=[0], logits=1)
    finish(model.forward([warm_up]))

    scheduler: Scheduler[TextJob] = Scheduler(pool, spec.step_tokens or STEP_TOKENS[device.type], spec.prefix_cache)
    speculator = _speculator(spec, model, draft, context_length, pool.size)
    batcher = Batcher(model, scheduler, emit, _picker(use_kernels), speculator)
    planner = Planner(vocabulary, context_length, pool.size * BLOCK_TOKENS)
    return BuiltinEngine(planner, batcher, compute, emit)


def _allocate_cache(spec: TextModelSpec, models: list[Model], device: torch.device, context_length: int) -> BlockPool:
    block_bytes = sum(model.block_bytes for model in models)
    context_bytes = blocks_for(context_length) * block_bytes
    if spec.kv_cache_mb:
        blocks = (spec.kv_cache_mb << 20) // block_bytes
    else:
        mapped_bytes = sum(model.mapped_bytes for model in models)
        blocks = cache_size.default_bytes(device, context_bytes, mapped_bytes) // block_bytes
    if blocks < blocks_for(spec.context_length or 1):
        needed = math.ceil(context_bytes / 2**20)
        raise SetupError(f"{context_length} tokens of context need a `kv_cache_mb` of {needed}")
    if blocks * BLOCK_TOKENS < context_length:
        cause = "its `kv_cache_mb`" if spec.kv_cache_mb else "the memory that is free"
        logger.warning("The context of %s is cut to %d tokens by %s", spec.name, blocks * BLOCK_TOKENS, cause)
    for model in models:
        model.allocate(blocks)
    grown = device.type == "cpu" and not spec.kv_cache_mb
    return BlockPool(blocks, spare=blocks - cache_size.CPU_CACHE_BYTES // block_bytes if grown else 0)


def _load_draft(
    spec: ModelSpec, vocabulary: Vocabulary, device: torch.device, use_kernels: bool, context_length: int
) -> _DraftModel:
    folder = sources.fetch(spec)
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    context_length = min(context_length, _max_context(config))
    model = load_model(folder, device, use_kernels, context_length, Precision.INT8)  # no result depends on it
    return _DraftModel(model, context_length, min(config.vocab_size, vocabulary.size))


def _speculator(
    spec: TextModelSpec, model: Model, small: _DraftModel | None, context_length: int, blocks: int
) -> Speculator | None:
    lookup = spec.speculation.get("lookup")
    if lookup is None:
        lookup = not isinstance(model, TorchModel)  # whose rounding depends on the number of rows
    if not lookup and not small:
        return None
    draft = None
    if small:
        cost = StepCost.measure(small.model, small.context_length)
        draft = Draft(small.model, cost, blocks, small.context_length, small.vocabulary_size)
    return Speculator(StepCost.measure(model, context_length), lookup, draft)


def _picker(use_kernels: bool) -> Picker:
    if not use_kernels:
        return Picker()
    from parley.engines.text.builtin.on_kernels.picker import KernelPicker

    return KernelPicker()


def load_model(
    folder: Path, device: torch.device, use_kernels: bool, context_length: int, precision: Precision = Precision.FLOAT
) -> Model:
    """`precision` counts only on the kernels."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type != "mistral3":
        raise SetupError(f"a {config.model_type} model does not generate text")
    load = _load_mistral3 if config.model_type == "mistral3" else transformers.AutoModelForCausalLM.from_pretrained
    if device.type != "cpu":
        return TorchModel(load(folder, dtype=half_precision(config.dtype, config.model_type)).to(device))
    if use_kernels:
        from parley.engines.text.builtin.on_kernels.architecture import why_unsupported
        from parley.engines.text.builtin.on_kernels.model import KernelModel

        reason = why_unsupported(config)
        if not reason:
            return KernelModel(folder, config, context_length, precision)
        logger.info("The model runs on plain torch: %s", reason)
    return TorchModel(load(folder, dtype=torch.float32))


def _load_mistral3(folder: Path, dtype: torch.dtype | str) -> transformers.PreTrainedModel:
    """transformers has it only as a model for images and text. The part for images is never used."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    del model.model.vision_tower, model.model.multi_modal_projector
    return model


def context_length_of(spec: TextModelSpec, config: transformers.PreTrainedConfig) -> int:
    max_length = _max_context(config)
    if spec.context_length and spec.context_length > max_length:
        raise SetupError(f"its `context_length` can be {max_length} at most")
    return spec.context_length or max_length


def _max_context(config: transformers.PreTrainedConfig) -> int:
    max_length = getattr(config, "max_position_embeddings", 2048)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, transformers moves the whole batch to other frequencies, so results would depend on batch-mates.
        return rope.get("original_max_position_embeddings", max_length)
    return max_length

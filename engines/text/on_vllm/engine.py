"""The vLLM engine, behind the same interface as the built-in one."""

import asyncio
import math
from dataclasses import replace
from pathlib import Path

import torch
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest

from parley.engines.interface import Emit
from parley.engines.runtime import devices, sources
from parley.engines.text.base import TextEngine
from parley.engines.text.on_vllm import arguments, parameters, toolchain
from parley.engines.text.on_vllm.core import Core
from parley.engines.text.on_vllm.run import Run
from parley.engines.text.plan import Plan, Planner
from parley.engines.text.vocabulary import Vocabulary
from parley.engines.types import Code, Load, ModelSpec, ParleyError, SetupError, TextModelSpec


class VllmEngine(TextEngine):
    path = "vllm"

    def __init__(self, core: Core, planner: Planner, adapters: dict[str, LoRARequest], emit: Emit) -> None:
        super().__init__(planner, emit)
        self.core = core
        self._adapters = adapters
        self._requests = 0

    @classmethod
    async def launch(
        cls, spec: TextModelSpec, device: torch.device, beside_speech: bool, models_left: int, emit: Emit
    ) -> "VllmEngine":
        """It takes an equal part of the GPU's free memory with the other `models_left`, itself included."""
        derived = toolchain.prepare() if device.type == "cuda" else arguments.for_cpu()
        model = spec.source if spec.fetched_by_vllm else str(await asyncio.to_thread(sources.fetch, spec))
        adapters = {}
        folders = []
        for number, (name, source) in enumerate(spec.adapters.items(), 1):
            folder = await asyncio.to_thread(sources.fetch, ModelSpec(name=name, source=source))
            folders.append(folder)
            adapters[name] = LoRARequest(name, number, str(folder))
        derived |= arguments.for_adapters(folders)
        draft = await asyncio.to_thread(sources.fetch, spec.draft) if spec.draft else None
        derived |= arguments.for_speculation(bool(spec.speculation.get("lookup")), draft, device.type == "cuda")
        figures = ""
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            share = spec.vllm.get("gpu_memory_utilization")
            share = share or devices.text_share(free, total, _weight_bytes(spec, model), models_left)
            derived |= arguments.for_gpu(share)
            figures = (
                f" with {share * total / devices.GIB:.1f} GiB of the GPU's {total / devices.GIB:.1f} GiB "
                "(if the log says that is too little, lower `context_length` or raise `tensor_parallel_size`)"
            )
        core = Core(arguments.engine_arguments(spec, model, beside_speech, derived))
        try:
            with sources.reporting(f"Loading {spec.name}"):
                llm = await core.alive()
            for adapter in adapters.values():
                await llm.add_lora(adapter)
            config = llm.model_config
            where = {"revision": config.tokenizer_revision, "trust_remote_code": config.trust_remote_code}
            vocabulary = Vocabulary(config.tokenizer, config.get_vocab_size(), spec.chat_template, **where)
        except Exception as error:
            await core.close()
            cause = " ".join(str(error).split())[:1000].rstrip(".")
            raise SetupError(f"vLLM did not start{figures}: {cause}") from error
        return cls(core, Planner(vocabulary, config.max_model_len), adapters, emit)

    @property
    def ready(self) -> bool:
        return self.core.ready

    @property
    def load(self) -> Load:
        blocks = self.core.blocks
        stats = self.core.stats
        idle = Load(blocks=blocks, context_length=self.planner.context_length)
        if not self._requests:  # vLLM reports only as it steps
            return idle
        return replace(idle, batch=stats.num_running_reqs, blocks_in_use=math.ceil(stats.kv_cache_usage * blocks))

    async def close(self) -> None:
        await self.core.close()

    async def _run(self, job: str, plan: Plan) -> None:
        parameters.check(plan)
        config = (await self.core.alive()).vllm_config
        run = Run(plan, self._adapters.get(plan.request.model), config, lambda event: self._emit([(job, event)]))
        self._requests += 1
        try:
            await self.core.run(run.carry_on)
        except VLLMClientError as error:
            raise ParleyError(Code.UNSUPPORTED, f"vLLM refused the request: {error}") from None
        finally:
            self._requests -= 1
        self._emit([(job, run.ending())])


def _weight_bytes(spec: TextModelSpec, model: str) -> int:
    """On each GPU, or 0 where the files do not tell."""
    if spec.vllm.keys() & {"quantization", "cpu_offload_gb"} or not Path(model).is_dir():
        return 0
    stored = sum(path.stat().st_size for path in Path(model).glob("model*.safetensors"))  # not Mistral's second copy
    config = sources.read_config(spec)
    halved = "float32" in (config.get("dtype"), config.get("torch_dtype"))  # vLLM loads those in 16 bits
    return stored // (2 if halved else 1) // spec.tensor_parallel_size

"""How a worker loads a text model: on vLLM, or on the built-in engine."""

import importlib.util
import logging
from pathlib import Path

from parley.engines.interface import Engine
from parley.engines.loader import Loader, check_precision, precision_of
from parley.engines.runtime import devices, fingerprints, sources
from parley.engines.text.builtin.load import load_text_engine
from parley.engines.text.vocabulary import learnt_tokens
from parley.engines.types import ModelSpec, Precision, SetupError, TextModelSpec

logger = logging.getLogger("parley")

VLLM_ARGUMENTS_FOR_WEIGHTS = ("quantization", "hf_overrides", "tokenizer")


class TextLoader(Loader[TextModelSpec]):
    takes_free_memory = True  # for its KV cache

    def check_settings(self) -> None:
        if self.spec.draft and not self.spec.fetched_by_vllm:
            _check_draft(self.spec, self.spec.draft)
        if not self._uses_vllm():
            if any(self.spec.speculation.values()) and self.environment.device.type != "cpu":
                raise SetupError(
                    "on a GPU, `speculation` needs vLLM: guesses would cost the built-in engine its graphs"
                )
            if self.spec.vllm:
                logger.warning("%s runs on the built-in engine, so its `vllm` arguments have no effect", self.spec.name)
            return
        if not _vllm_is_installed():
            raise SetupError('its settings need vLLM, which is not installed: `pip install ".[gpu]"`')
        from parley.engines.text.on_vllm import arguments

        arguments.check(self.spec)

    async def load(self) -> Engine:
        if self._uses_vllm():
            return await self._launch_vllm()
        return await self.load_on_compute_thread(self._build)

    def identify_weights(self, engine: Engine) -> dict[str, str]:
        spec = self.spec
        folder = sources.folder_at_hand(spec) if spec.fetched_by_vllm else sources.fetch(spec)
        files = fingerprints.of_folder(folder) if folder else (spec.source, spec.revision)
        changes = [spec.vllm.get(name) if engine.path == "vllm" else None for name in VLLM_ARGUMENTS_FOR_WEIGHTS]
        base = fingerprints.combine(files, precision_of(engine), changes)
        weights = {spec.name: base}
        for name, source in spec.adapters.items():
            adapter = fingerprints.of_folder(sources.fetch(ModelSpec(name=name, source=source)))
            weights[name] = fingerprints.combine(base, adapter)
        return weights

    def _uses_vllm(self) -> bool:
        if self.spec.needs_vllm:
            return True
        return self.spec.engine == "auto" and self.environment.device.type == "cuda" and _vllm_is_installed()

    async def _launch_vllm(self) -> Engine:
        check_precision(self.spec, Precision.FLOAT)
        from parley.engines.text.on_vllm.engine import VllmEngine

        shared = self.environment
        text_specs = [spec for spec in shared.specs if isinstance(spec, TextModelSpec)]
        beside_other_tasks = len(text_specs) < len(shared.specs)
        still_to_load = len(text_specs) - text_specs.index(self.spec)
        return await VllmEngine.launch(self.spec, shared.device, beside_other_tasks, still_to_load, shared.emit)

    def _build(self, folder: Path, use_kernels: bool) -> Engine:
        shared = self.environment
        with devices.keeping_reserve(shared.device):
            return load_text_engine(self.spec, folder, shared.device, use_kernels, shared.compute, shared.emit)


def _check_draft(spec: TextModelSpec, draft: ModelSpec) -> None:
    own_tokens, draft_tokens = (learnt_tokens(sources.fetch(each)) for each in (spec, draft))
    if own_tokens != draft_tokens:
        raise SetupError(f"its `speculation.draft`, {draft.source!r}, has another tokenizer")


def _vllm_is_installed() -> bool:
    return importlib.util.find_spec("vllm") is not None

"""Times our engines on a GPU beside transformers, with random weights: python -m load_tests.gpu"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engines.compute import Urgency, finish
from engines.devices import half_precision
from engines.speech.audio import RATE
from engines.speech.mel import LogMel
from engines.speech.recogniser import Hints
from engines.text.batcher import Batcher
from engines.text.blocks import BlockPool, blocks_for
from engines.text.plan import Planner
from engines.text.scheduler import Scheduler
from engines.text.torch_model import TorchModel
from engines.text.types import Options, TextRequest
from engines.text.vocabulary import Vocabulary
from load_tests import random_models

TOKENS, CLIP_SECONDS = 64, 5


def fastest(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def text(model: Any, clients: int) -> tuple[float, float]:
    """Tokens a second: ours, and those of transformers' `generate`."""
    prompts = torch.randint(2, model.config.vocab_size, (clients, TOKENS))
    ours, blocks = TorchModel(copy.deepcopy(model)), clients * blocks_for(2 * TOKENS)
    ours.allocate(blocks)
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        random_models.save_tokenizer(Path(folder))
        planner = Planner(Vocabulary(folder, model.config.vocab_size), 2 * TOKENS)

    def run() -> None:
        events: list[Any] = []
        batcher = Batcher(ours, Scheduler(BlockPool(blocks), step_tokens=2048), events.extend)
        for job, prompt in enumerate(prompts.tolist()):
            request = TextRequest("llm", prompt, Options(max_tokens=TOKENS, ignore_eos=True))
            batcher.inbox.append((str(job), planner.plan(request)))
        while batcher.poll() is not Urgency.IDLE:
            batcher.advance()
        assert sum(event.usage.completion_tokens for _, event in events) == clients * TOKENS

    def generate() -> None:
        inputs = prompts.to(model.device)
        model.generate(
            inputs, attention_mask=torch.ones_like(inputs), min_new_tokens=TOKENS, max_new_tokens=TOKENS
        ).cpu()

    return clients * TOKENS / fastest(run), clients * TOKENS / fastest(generate)


def speech(model: Any, count: int) -> tuple[float, float]:
    """Times real time: ours, and that of transformers' `generate`, which gets our features for free."""
    clips = list(np.random.default_rng(0).normal(0, 0.1, (count, CLIP_SECONDS * RATE)).astype(np.float32))
    ours, (features, real) = random_models.recogniser(model), LogMel(128, model.device)(clips)
    config = model.config
    tokens = {"decoder_start_token_id": config.blank_token_id, "max_new_tokens": 1000}
    durations = list(range(config.vocab_size, config.vocab_size + len(config.durations)))

    def generate() -> None:
        model.generate(
            features.to(model.dtype), attention_mask=real, suppress_tokens=durations, **tokens
        ).sequences.cpu()

    seconds = count * CLIP_SECONDS
    return seconds / fastest(lambda: finish(ours.transcribe(clips, [Hints()] * len(clips)))), seconds / fastest(
        generate
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny models on the CPU: a check, not a measurement")
    tiny = parser.parse_args().rehearse
    if not tiny and not torch.cuda.is_available():
        print(f"Skipped: torch {torch.__version__} finds no GPU.")
        return
    device, dtype = ("cpu", torch.float32) if tiny else ("cuda", half_precision(None))
    print(f"{'A rehearsal' if tiny else torch.cuda.get_device_name()}, {dtype}, torch {torch.__version__}")
    torch.set_grad_enabled(False)
    for what, model, measure, loads in (
        ("Tokens a second", random_models.decoder(tiny), text, (1, 16, 128)),
        ("Times real time", random_models.speech_model("parakeet_tdt", tiny), speech, (1, 16, 120)),
    ):
        for load in (2,) if tiny else loads:
            ours, theirs = measure(model.to(device, dtype), load)
            print(
                f"{what}, {load} at once: {ours:.0f}; transformers {theirs:.0f}; ratio {ours / theirs:.2f}", flush=True
            )


if __name__ == "__main__":
    main()

"""Times our engines on a GPU, with graphs and without, beside transformers: python -m load_tests.gpu"""

import argparse
import copy
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from load_tests import random_models
from load_tests.traced import graphs_for
from parley.engines.runtime.compute import Urgency, finish
from parley.engines.runtime.devices import half_precision
from parley.engines.runtime.graphs import Graphs
from parley.engines.speech.models.mel import LogMel
from parley.engines.speech.models.torch_recognisers import Parakeet
from parley.engines.speech.recogniser import Hints
from parley.engines.speech.types import RATE
from parley.engines.text.blocks import BlockPool, blocks_for
from parley.engines.text.builtin.batcher import Batcher
from parley.engines.text.builtin.scheduler import Scheduler
from parley.engines.text.builtin.torch_model import TorchModel
from parley.engines.text.plan import Planner
from parley.engines.text.sampling import Picker
from parley.engines.text.types import Options, TextRequest
from parley.engines.text.vocabulary import Vocabulary

CLIP_SECONDS = 5


def fastest(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def replayed_and_eager(ours: TorchModel | Parakeet, graphs: Graphs, work: Callable[[], object]) -> list[float]:
    """The first of the runs captures, so the fastest does not."""
    times = []
    for each in graphs, None:
        ours.graphs = each
        times.append(fastest(work))
    if graphs.failed or not len(graphs):
        raise SystemExit("FAILED: the work was not replayed as graphs.")
    return times


def text(model: Any, clients: int, tokens: int) -> list[float]:
    """Tokens a second: ours with graphs, ours without, and those of transformers' `generate`."""
    prompts = torch.randint(2, model.config.vocab_size, (clients, tokens))
    ours = TorchModel(copy.deepcopy(model))
    blocks = clients * blocks_for(2 * tokens)
    ours.allocate(blocks)
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        random_models.save_tokenizer(Path(folder))
        planner = Planner(Vocabulary(folder, model.config.vocab_size), 2 * tokens)

    def run() -> None:
        events: list[Any] = []
        batcher = Batcher(ours, Scheduler(BlockPool(blocks), step_tokens=2048), events.extend, Picker())
        for job, prompt in enumerate(prompts.tolist()):
            request = TextRequest("llm", prompt, Options(max_tokens=tokens, ignore_eos=True))
            batcher.inbox.append((str(job), planner.plan(request)))
        while batcher.poll() is not Urgency.IDLE:
            batcher.advance()
        assert sum(event.usage.completion_tokens for _, event in events) == clients * tokens

    def generate() -> None:
        inputs = prompts.to(model.device)
        model.generate(
            inputs, attention_mask=torch.ones_like(inputs), min_new_tokens=tokens, max_new_tokens=tokens
        ).cpu()

    times = *replayed_and_eager(ours, graphs_for(model.device), run), fastest(generate)
    return [clients * tokens / each for each in times]


def speech(model: Any, count: int) -> list[float]:
    """Times real time, likewise. Transformers' `generate` gets our features for free."""
    clips = list(np.random.default_rng(0).normal(0, 0.1, (count, CLIP_SECONDS * RATE)).astype(np.float32))
    ours = random_models.recogniser(model)
    features, real = LogMel(128, model.device)(clips)
    assert isinstance(ours, Parakeet)
    config = model.config
    tokens = {"decoder_start_token_id": config.blank_token_id, "max_new_tokens": 1000}
    durations = list(range(config.vocab_size, config.vocab_size + len(config.durations)))

    def generate() -> None:
        model.generate(
            features.to(model.dtype), attention_mask=real, suppress_tokens=durations, **tokens
        ).sequences.cpu()

    def run() -> None:
        finish(ours.transcribe(clips, [Hints()] * count))

    times = *replayed_and_eager(ours, graphs_for(model.device), run), fastest(generate)
    return [count * CLIP_SECONDS / each for each in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny models on the CPU: a check, not a measurement")
    tiny = parser.parse_args().rehearse
    if not tiny and not torch.cuda.is_available():
        print(f"Skipped: torch {torch.__version__} finds no GPU.")
        return
    device = "cpu" if tiny else "cuda"
    dtype = torch.float32 if tiny else half_precision(None)
    title = "A rehearsal" if tiny else torch.cuda.get_device_name()
    print(f"{title}, {dtype}, random weights, torch {torch.__version__}")
    torch.set_grad_enabled(False)
    for what, model, measure, loads in (
        (
            "Tokens a second",
            random_models.decoder(tiny),
            functools.partial(text, tokens=8 if tiny else 64),
            (1, 16, 128),
        ),
        ("Times real time", random_models.speech_model("parakeet_tdt", tiny), speech, (1, 16, 120)),
    ):
        for load in (2,) if tiny else loads:
            replayed, eager, theirs = measure(model.to(device, dtype), load)
            figures = f"graphs {replayed:.0f}; eager {eager:.0f}; transformers {theirs:.0f}"
            print(f"{what}, {load} at once: {figures}; ratio {replayed / theirs:.2f}", flush=True)


if __name__ == "__main__":
    main()

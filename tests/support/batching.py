"""The real batcher and kernels with no threads around them, and random requests for them."""

import functools
import random
from collections import defaultdict

import numpy as np

from parley.engines.runtime.compute import Urgency
from parley.engines.text.blocks import BLOCK_TOKENS, BlockPool
from parley.engines.text.builtin.batcher import Batcher
from parley.engines.text.builtin.draft import Draft
from parley.engines.text.builtin.load import load_model
from parley.engines.text.builtin.on_kernels.picker import KernelPicker
from parley.engines.text.builtin.scheduler import Scheduler
from parley.engines.text.builtin.step_cost import StepCost
from parley.engines.text.plan import Planner
from parley.engines.text.types import Guide, Options, TextRequest
from parley.engines.text.vocabulary import Vocabulary
from parley.engines.types import Precision
from tests.support import tiny
from tests.support.driver import Result
from tests.support.models import CPU

RAISES, GIVES_NAN = 256, 257  # a prompt that starts with one of these breaks the model


COST = StepCost(reading_seconds=1.0, row_seconds=0.06)  # in the proportion that int8 has


def drafting(folder, blocks, precision=Precision.INT4, context_length=512):
    """A draft that is taken to be cheap. A model in int4 guesses its own tokens about half of the time."""
    model = load_model(folder, CPU, True, context_length, precision)
    model.allocate(blocks)
    return Draft(Faulty(model, raises=False), StepCost(0.08, 0.005), blocks, context_length, 258)


class Faulty:
    """The real model, which fails for marked prompts and notes the size of each batch."""

    path = "faulty"

    def __init__(self, model, raises=True):
        self._raises = raises
        self._model, self.copy_blocks, self.batches = model, model.copy_blocks, []

    def forward(self, chunks):
        self.batches.append([len(chunk.tokens) for chunk in chunks])
        logits = yield from self._model.forward(chunks)
        yield
        marks = np.array([chunk.group.sequences[0].tokens[0] for chunk in chunks])
        if self._raises and RAISES in marks:
            raise RuntimeError("injected")
        logits[np.repeat(marks == GIVES_NAN, [chunk.logits for chunk in chunks]), 5] = np.nan
        return logits


@functools.cache
def read_vocabulary(folder):
    return Vocabulary(folder, 258)


class Rig:
    def __init__(self, folder, blocks, step_tokens, prefix_cache=True, precision=Precision.FLOAT, speculator=None):
        model = load_model(folder, CPU, True, 512, precision)
        model.allocate(blocks)
        self.model, self.events = Faulty(model), defaultdict(list)
        self.scheduler = Scheduler(BlockPool(blocks), step_tokens, prefix_cache)
        self.batcher = Batcher(self.model, self.scheduler, self._receive, KernelPicker(), speculator)
        self.planner = Planner(read_vocabulary(folder), min(512, blocks * BLOCK_TOKENS), blocks * BLOCK_TOKENS)

    def start(self, job, request):
        self.batcher.inbox.append((job, self.planner.plan(request)))

    def drain(self):
        for _ in range(200_000):
            if self.batcher.poll() is Urgency.IDLE:
                return
            self.batcher.advance()
        raise AssertionError("the engine never came to rest")

    def solo(self, request):
        self.start("solo", request)
        self.drain()
        return Result(self.events.pop("solo"))

    def _receive(self, events):
        for job, event in events:
            self.events[job].append(event)


def random_request(rng, tenants):
    shared = random.Random(rng.randrange(3)).choices(range(2, 256), k=rng.choice([0, 31, 32, 64, 70]))
    prompt = (
        rng.choices([[], [RAISES], [GIVES_NAN]], [14, 1, 1])[0]
        + shared
        + rng.choices(range(2, 256), k=rng.choice([0, 1, 9]))
    )
    choices = {
        "temperature": [0.7, 2.0],
        "top_k": [3, 40],
        "top_p": [0.5],
        "repetition_penalty": [1.5],
        "frequency_penalty": [0.5],
        "min_tokens": [1],
        "logit_bias": [{tiny.END: 3.0}, {tiny.END: 100.0}],
        "stop": [("a", "xy")],
        "bad_words": [("e", "th")],
        "guide": [Guide("regex", "[a-z]{3,50}")],
        "n": [2],
        "beam_width": [2, 3, 5],
        "length_penalty": [1.0],
        "early_stopping": [False],
        "distinct": [True],
        "priority": [1, 2, 200],
    }
    options = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.3}
    if "beam_width" not in options and rng.random() < 0.1:
        options |= {"echo": True, "score_prompt": True}
    options = Options(max_tokens=rng.randint(1, 50), seed=rng.randrange(99), logprobs=2, **options)
    return TextRequest("llm", prompt, options, stream=rng.random() < 0.5, tenant=rng.choice(tenants))

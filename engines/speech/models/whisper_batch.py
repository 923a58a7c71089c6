"""Runs Whisper on several clips in step. Each clip has a job of its own, which asks for the model's work."""

from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from parley.engines.runtime.compute import Pass
from parley.engines.speech.models.whisper_decoder import Step

T = TypeVar("T")


class Encode(NamedTuple):
    clip: np.ndarray


# An `Encode` is answered with the clip's frames, and a `Step` with the next token's logits.
Job = Generator[Encode | Step, Any, T]


def in_step(
    jobs: Iterable[Job[T]],
    max_batch: int,
    encode: Callable[[list[np.ndarray]], Pass[list[torch.Tensor]]],
    step: Callable[[list[Step]], np.ndarray],
) -> Pass[list[T]]:
    """A job that ends gives its place to the next."""
    waiting = enumerate(jobs)
    running: dict[int, Job[T]] = {}
    requests: dict[int, Encode | Step] = {}
    results: dict[int, T] = {}

    def answer(number: int, reply: Any) -> None:
        try:
            requests[number] = running[number].send(reply)
        except StopIteration as stop:
            results[number] = stop.value
            del running[number]
            requests.pop(number, None)

    while True:
        for number, job in islice(waiting, max_batch - len(running)):
            running[number] = job
            answer(number, None)
        if not running:
            return [results[number] for number in range(len(results))]
        clips = {number: request.clip for number, request in requests.items() if isinstance(request, Encode)}
        steps = {number: request for number, request in requests.items() if isinstance(request, Step)}
        replies: Iterable[Any] = (yield from encode(list(clips.values()))) if clips else step(list(steps.values()))
        for number, reply in zip(clips or steps, replies, strict=True):
            answer(number, reply)
        yield None

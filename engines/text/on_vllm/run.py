"""One request on vLLM. All its progress is kept here, so it can carry on after the engine core is replaced."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any, NamedTuple

from vllm import RequestOutput, SamplingParams
from vllm.config import VllmConfig
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from parley.engines.runtime.concurrency import together
from parley.engines.text import sampling
from parley.engines.text.base import OutputBuilder
from parley.engines.text.beams import BeamSearch
from parley.engines.text.choice import Choice
from parley.engines.text.on_vllm import parameters
from parley.engines.text.on_vllm.arguments import MAX_LOGPROBS
from parley.engines.text.on_vllm.course import Course
from parley.engines.text.plan import Plan
from parley.engines.text.types import Logprob, Output, Progress
from parley.engines.types import Code, ParleyError

# A beam that takes its parent's likeliest token reads on from its parent's run, at the cost of one decoded token. A
# new request would compute its whole last block again.
BEAM_RUN_TOKENS = 8


class Step(NamedTuple):
    token: int
    logprobs: dict[int, Any]  # vLLM's, of that token and the likeliest ones; empty if none were asked for
    prompt_logprobs: list[dict[int, Any] | None] | None


Steps = AsyncGenerator[Step]


class Run:
    def __init__(
        self, plan: Plan, adapter: LoRARequest | None, config: VllmConfig, send: Callable[[Progress | Output], None]
    ) -> None:
        self._plan = plan
        self._adapter = adapter
        self._send = send
        self._block_tokens = config.cache_config.block_size
        self._output = OutputBuilder(plan)
        self._beams = BeamSearch(plan) if plan.options.beam_width > 1 else None
        self._choices = [] if self._beams else [Choice(plan, index) for index in range(plan.options.n or 1)]
        self._courses = [Course(plan, index, config.use_v2_model_runner) for index in range(len(self._choices))]

    @property
    def blocks(self) -> int:
        """About how many it holds: vLLM does not say."""
        prompt = len(self._plan.prompt)
        replies = self._beams.beams if self._beams else [choice.reply for choice in self._choices]
        own = (prompt % self._block_tokens + len(reply.tokens) for reply in replies)
        return prompt // self._block_tokens + sum(tokens // self._block_tokens + 1 for tokens in own)

    async def carry_on(self, llm: AsyncLLM) -> None:
        """Run the request to its end, from wherever an earlier call stopped."""
        if self._beams:
            await self._search(llm, self._beams)
        else:
            await together(self._choose(llm, index) for index in range(len(self._choices)))

    def ending(self) -> Output:
        usage = self._output.usage
        usage.reused_blocks = usage.cached_tokens // self._block_tokens
        usage.new_blocks = self.blocks - usage.reused_blocks
        return self._output.ending()

    async def _choose(self, llm: AsyncLLM, index: int) -> None:
        self._courses[index].resume(len(self._choices[index].reply.tokens))
        while not self._choices[index].finished:
            await self._follow(llm, index)

    async def _follow(self, llm: AsyncLLM, index: int) -> None:
        """One request to vLLM, for as long as it stays on course."""
        choice = self._choices[index]
        course = self._courses[index]
        made = choice.reply.tokens
        position = course.start
        given = made[:position]
        async with aclosing(self._steps(llm, given, parameters.for_choice(course, given))) as steps:
            async for step in steps:
                if course.refuses(made, position, step.token):
                    return
                if position == len(made):
                    self._take(choice, step)
                elif step.token != made[position]:  # rounding differs between batches
                    self._diverged(index)
                    return
                if choice.finished:
                    return
                position += 1
        course.move(position)

    def _diverged(self, index: int) -> None:
        """vLLM did not repeat a token that the choice already has."""
        if not self._plan.options.guide:
            self._courses[index].move(len(self._choices[index].reply.tokens))
        elif self._plan.request.stream or self._plan.request.generated:
            raise ParleyError(Code.UNAVAILABLE, "vLLM had to make this guided reply again, and did not repeat itself.")
        else:
            self._choices[index] = Choice(self._plan, index)

    def _take(self, choice: Choice, step: Step) -> None:
        plan = self._plan
        reply = choice.reply
        if step.prompt_logprobs:
            reply.prompt_logprobs = list(map(self._describe, plan.prompt, step.prompt_logprobs))
        if plan.max_tokens:
            reply.push(step.token, self._describe(step.token, step.logprobs) if step.logprobs else None)
        else:
            reply.finish("length")
        self._output.produced(choice.deltas())
        if not all(each.finished for each in self._choices):  # the last deltas go out with the ending
            self._send_events()

    def _send_events(self) -> None:
        for event in self._output.events():
            self._send(event)

    def _describe(self, token: int, logprobs: dict[int, Any] | None) -> Logprob:
        piece = self._plan.vocabulary.piece
        wanted = self._plan.options.logprobs
        if not logprobs:
            return Logprob(token, piece(token), None)
        others = tuple(Logprob(other, piece(other), value) for other, value in _ranked(logprobs)[:wanted])
        return Logprob(token, piece(token), logprobs[token].logprob, others)

    async def _search(self, llm: AsyncLLM, search: BeamSearch) -> None:
        runs: list[Steps | None] = [None] * len(search.beams)
        try:
            while not search.finished:
                likeliest = await together(self._offer_candidates(llm, search, runs, beam) for beam in range(len(runs)))
                steps = search.advance()
                self._output.produced(search.deltas())
                if not search.finished:
                    self._send_events()
                parents = runs
                runs = [parents[beam] if token == likeliest[beam] else None for beam, token in steps]
                await _close(run for run in parents if run not in runs)
        finally:
            await _close(runs)

    async def _offer_candidates(self, llm: AsyncLLM, search: BeamSearch, runs: list[Steps | None], beam: int) -> int:
        """Offer one beam's candidates to the search. Returns the token that its run goes on with."""
        plan = self._plan
        tokens = search.beams[beam].tokens
        width = plan.options.beam_width
        forbidden = set(sampling.forbidden(plan, tokens))
        ahead = min(BEAM_RUN_TOKENS, plan.max_tokens - len(tokens))

        async def start(logprobs: int) -> Step:
            await _close([runs[beam]])
            run = self._steps(llm, tokens, parameters.for_beam(plan, ahead, logprobs))
            runs[beam] = run
            return await anext(run)

        run = runs[beam]
        inherited = await anext(run, None) if run else None
        step = inherited or await start(2 * width)
        if len(step.logprobs.keys() - forbidden) <= width:  # rare: bad words took half of the candidates
            step = await start(MAX_LOGPROBS)
        allowed = [(token, logprob) for token, logprob in _ranked(step.logprobs) if token not in forbidden]
        search.offer(beam, allowed[: search.candidate_count])
        return step.token

    async def _steps(self, llm: AsyncLLM, generated: list[int], wanted: SamplingParams) -> Steps:
        """One request to vLLM, token by token. Closing it aborts the request."""
        request = self._plan.request
        first = True
        prompt = tokens_input(self._plan.prompt + generated, cache_salt=self._plan.cache_scope or None)
        asked = llm.generate(
            prompt, wanted, uuid.uuid4().hex, lora_request=self._adapter, priority=request.options.priority
        )
        async with aclosing(asked) as outputs:
            async for output in outputs:
                (completion,) = output.outputs
                gave_nothing = output.finished and first and not completion.token_ids
                if gave_nothing or completion.finish_reason not in (None, "stop", "length"):
                    raise ParleyError(Code.INTERNAL, f"vLLM ended the request with {completion.finish_reason!r}.")
                if not self._output.usage.first_scheduled_ns:
                    self._note_start(output)
                for position, token in enumerate(completion.token_ids):
                    logprobs = completion.logprobs[position] if completion.logprobs else {}
                    yield Step(token, logprobs, output.prompt_logprobs if first else None)
                    first = False

    def _note_start(self, output: RequestOutput) -> None:
        usage = self._output.usage
        usage.cached_tokens = min(output.num_cached_tokens or 0, usage.prompt_tokens)
        self._output.read_prompt(usage.prompt_tokens, usage.cached_tokens)
        seconds_ago = time.monotonic() - output.metrics.scheduled_ts  # the core's clock is this machine's too
        usage.first_scheduled_ns = time.time_ns() - int(seconds_ago * 1e9)


def _ranked(logprobs: dict[int, Any]) -> list[tuple[int, float]]:
    return sorted(((token, entry.logprob) for token, entry in logprobs.items()), key=lambda pair: (-pair[1], pair[0]))


async def _close(runs: Iterable[Steps | None]) -> None:
    await asyncio.gather(*(run.aclose() for run in runs if run), return_exceptions=True)

"""`speculation` becomes vLLM's own."""

import pytest
from vllm import AsyncEngineArgs
from vllm.config import SpeculativeConfig

from parley.engines.host import Host
from parley.engines.text.on_vllm import arguments
from parley.engines.types import Code, SetupError, TextModelSpec
from tests.support.driver import Driver
from tests.support.models import VLLM_ON_CPU


async def test_vllm_looks_guesses_up_and_gives_the_built_in_engines_greedy_tokens(tiny_model):
    speculation = {"lookup": True}
    host = Host("cpu", threads=2)
    try:
        await host.load(
            [
                TextModelSpec(
                    name="llm", source=str(tiny_model), engine="vllm", vllm=VLLM_ON_CPU, speculation=speculation
                ),
                TextModelSpec(name="builtin", source=str(tiny_model)),
            ]
        )
        engine = Driver(host)
        assert (await host.engines["llm"].core.alive()).vllm_config.speculative_config.method == "ngram"
        for options in ({"max_tokens": 60, "logprobs": 1}, {"max_tokens": 8, "beam_width": 2}):
            ours, theirs = [
                await engine.generate("abcabcabc", model=model, stream=True, ignore_eos=True, **options)
                for model in ("builtin", "llm")
            ]
            assert theirs.token_lists == ours.token_lists
        refusal = (await engine.generate("abc", temperature=1.0, min_p=0.1)).failure
        assert refusal.code == Code.UNSUPPORTED and "min_p" in refusal.message
    finally:
        await host.close()


def test_vllm_takes_the_draft(tiny_model):
    """Running one needs kernels that this platform lacks."""
    spec = TextModelSpec(name="llm", source=str(tiny_model), vllm=VLLM_ON_CPU)
    given = arguments.engine_arguments(spec, spec.source, False, arguments.for_speculation(False, tiny_model, False))
    config = AsyncEngineArgs(**given).create_engine_config().speculative_config
    assert config.uses_draft_model() and config.draft_model_config.model == str(tiny_model)


def test_vllm_knows_the_lookup_for_a_gpu():
    assert SpeculativeConfig(**arguments.for_speculation(True, None, on_gpu=True)["speculative_config"]).use_ngram_gpu()


@pytest.mark.parametrize(
    "settings",
    [
        {"speculation": {"lookup": True, "draft": "small"}},
        {"speculation": {"lookup": True}, "vllm": {"speculative_config": {"method": "ngram"}}},
    ],
)
def test_two_ways_of_speculating_are_refused_by_name(settings):
    with pytest.raises(SetupError, match="`speculation"):
        arguments.check(TextModelSpec(name="llm", source="any", **settings))

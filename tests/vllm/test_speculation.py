"""`speculation` becomes vLLM's own."""

import pytest

from parley.engines.host import Host
from parley.engines.text.on_vllm import arguments
from parley.engines.types import Code, SetupError, TextModelSpec
from tests.support.driver import Driver
from tests.support.models import VLLM_ON_CPU


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
async def test_vllm_speculates_and_gives_the_built_in_engines_greedy_tokens(tiny_model, method):
    speculation = {"lookup": True} if method == "ngram" else {"draft": str(tiny_model)}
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
        assert (await host.engines["llm"].core.alive()).vllm_config.speculative_config.method == method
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

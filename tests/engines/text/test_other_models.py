"""Whole engines on models other than SmolLM2."""

import asyncio

import pytest
import torch
import transformers

from parley.engines.host import Host
from parley.engines.text.types import Chat
from parley.engines.types import Code, SetupError, TextModelSpec
from tests.support import tiny
from tests.support.driver import Driver
from tests.support.models import GPT2, PROMPTS, reference_greedy


@pytest.fixture
async def load():
    host = Host("cpu", threads=2)

    async def load(source, **spec):
        await host.load([TextModelSpec(name="llm", source=str(source), **spec)])
        return Driver(host)

    yield load
    await host.close()


async def test_distilgpt2_equals_transformers_alone_and_batched(load):
    engine = await load(GPT2)
    expected = [reference_greedy(GPT2, prompt, 16) for prompt in PROMPTS[:16]]
    assert (await engine.generate(PROMPTS[0])).tokens == expected[0]
    assert [result.tokens for result in await asyncio.gather(*map(engine.generate, PROMPTS[:16]))] == expected
    refusal = (await engine.generate(Chat([{"role": "user", "content": "hi"}]))).failure
    assert refusal.code == Code.INVALID_REQUEST and "chat_template" in refusal.message


@pytest.mark.parametrize("family", ["mistral", "ministral3"])
async def test_mistral3_equals_transformers(load, tmp_path, family):
    text = transformers.AutoConfig.from_pretrained(tiny.save_decoder(tmp_path, family))
    if family == "ministral3":  # past this length, its attention scales each query by its position
        text.rope_parameters |= {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 1.0}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(text_config=text.to_dict(), vision_config={"model_type": "pixtral"} | vision)
    model = transformers.Mistral3ForConditionalGeneration(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    prompt = list(range(20, 60))
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8, eos_token_id=None)
    engine = await load(tmp_path)
    assert (await engine.generate(prompt, max_tokens=8, ignore_eos=True)).tokens == expected[0, 40:].tolist()


async def test_a_chat_template_can_be_overridden_but_not_by_a_request(load, tmp_path):
    engine = await load(tiny.save_decoder(tmp_path), chat_template="{{ greeting }}, {{ messages[0].content }}")
    messages = [{"role": "user", "content": "{{ 1 + 1 }}"}]
    result = await engine.generate(Chat(messages, template_kwargs={"greeting": "Hello"}), echo=True)
    assert result.text.startswith("Hello, {{ 1 + 1 }}")
    hijack = await engine.generate(Chat(messages, template_kwargs={"chat_template": "mine"}))
    assert hijack.failure.code == Code.INVALID_REQUEST


@pytest.mark.parametrize("kernels", [True, False])
async def test_a_sampled_reply_carries_on_with_the_same_draws(load, tmp_path, kernels):
    engine = await load(tiny.save_decoder(tmp_path), kernels=kernels)
    options = {"temperature": 1.0, "seed": 4, "n": 2, "ignore_eos": True, "frequency_penalty": 0.3}
    whole = await engine.generate("abc", **options)
    rest = await engine.generate("abc", generated=(whole.token_lists[0][:9], whole.token_lists[1][:1]), **options)
    assert rest.token_lists == [whole.token_lists[0][9:], whole.token_lists[1][1:]]


async def test_a_reply_ends_at_the_end_token_of_any_of_the_models_files(load, tmp_path):
    tiny.save_decoder(tmp_path, eos_token_id=[10, 11])
    transformers.GenerationConfig(eos_token_id=12).save_pretrained(tmp_path)
    engine = await load(tmp_path)
    for token, reason in [(tiny.END, "stop"), (10, "stop"), (11, "stop"), (12, "stop"), (13, "length")]:
        assert (await engine.generate("abc", logit_bias={token: 100.0})).reasons == [reason]


async def test_a_context_that_cannot_be_had_stops_the_start(load, tmp_path):
    tiny.save_decoder(tmp_path, max_position_embeddings=8192)
    with pytest.raises(SetupError, match="context_length` can be 8192 at most"):
        await load(tmp_path, context_length=9000)
    with pytest.raises(SetupError, match="8192 tokens of context need a `kv_cache_mb` of"):
        await load(tmp_path, context_length=8192, kv_cache_mb=1)


async def test_a_dead_engine_loop_fails_the_health_check(load, tmp_path, monkeypatch):
    engine = await load(tiny.save_decoder(tmp_path))
    engine.host.check_health()
    monkeypatch.setattr(engine.host.engines["llm"].batcher.scheduler, "schedule", lambda: 1 / 0)
    engine.host.engines["llm"].cancel("anything")
    with pytest.raises(RuntimeError, match="compute thread has died"):
        async with asyncio.timeout(30):
            while True:
                engine.host.check_health()
                await asyncio.sleep(0.01)


@pytest.mark.parametrize("width", ["bfloat16", "int8", "int4"])
async def test_a_width_off_the_kernels_stops_the_start(load, tmp_path, width):
    with pytest.raises(SetupError, match=f"`quantization: {width}` is for the CPU kernels"):
        await load(tiny.save_decoder(tmp_path), quantization=width, kernels=False)

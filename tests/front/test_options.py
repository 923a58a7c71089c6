"""Options apart from any server: a model's defaults, and the cost of a refusal."""

import tracemalloc

import pytest

from app.openai.requests import ChatRequest, CompletionRequest, read
from app.options import OptionFields
from engines.types import ParleyError

REGEX = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "a"}
MANY = 200_000


@pytest.mark.parametrize(
    ("defaults", "request_", "expected"),
    [
        ({"min_tokens": 5}, {"max_tokens": 2}, {"min_tokens": 2}),
        ({"max_tokens": 2}, {"min_tokens": 5}, {"max_tokens": 5}),
        ({"n": 5}, {"beam_width": 2}, {"n": 2}),
        ({"beam_width": 2}, {"n": 5}, {"beam_width": 5}),
        ({"ignore_eos": True}, REGEX, {"ignore_eos": False}),
        (REGEX, {"end_id": -1}, {"guide": None}),
    ],
)
def test_a_default_never_makes_a_valid_request_fail(defaults, request_, expected):
    options = OptionFields(**request_).over(OptionFields(**defaults)).resolve()
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        (CompletionRequest, lambda: {"prompt": [1] * MANY + [None]}, f"prompt.{MANY}: should be a valid integer"),
        (CompletionRequest, lambda: {"prompt": [[None] * MANY]}, "prompt.0.0"),
        (CompletionRequest, lambda: {"prompt": "a", "stop": [0] * MANY}, "stop"),
        (CompletionRequest, lambda: {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(MANY)))}, "4096"),
        (ChatRequest, lambda: {"messages": [0] * MANY}, "messages"),
        (ChatRequest, lambda: {"messages": [{"role": "user", "content": [0] * MANY}]}, "content"),
        (ChatRequest, lambda: {"messages": [{"role": "user", "tool_calls": [0] * MANY}], "tools": [0] * MANY}, "tool"),
    ],
)
def test_a_long_list_of_mistakes_costs_no_more_than_one(kind, body, cause):
    data = {"model": "llm"} | body()
    tracemalloc.start()
    with pytest.raises(ParleyError, match=cause):
        read(kind, data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3e6

"""What a request may ask of its tool calls: `strict`, `allowed_tools`, and tools beside a response format."""

import dataclasses
import json

import jsonschema
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parley.app.api.openai.chat import ChatCompletion
from parley.app.api.openai.schemas import surely_fits
from parley.engines.text.choice import Choice
from parley.engines.text.grammar import Grammar
from parley.engines.text.types import Guide
from tests.app.api.openai.test_completions import QUESTION, TOOLS, chat, chat_both_ways, client  # noqa: F401

WEATHER, CLOCK = TOOLS
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
ANSWER = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": {"sure": True}}}}


@pytest.fixture
def server(tiny_server):
    return tiny_server


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def calls(choice):
    return [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls or ()]


@pytest.fixture
def says(server, monkeypatch):
    """The model calls no tools, so an unguided reply is made one of these texts. Returns the requests that it gets."""
    planner, requests = server.host.engines["llm"].planner, []
    plan = planner.plan

    def says(*texts):
        def scripted(request):
            requests.append(request)
            if request.options.guide:
                return plan(request)
            rule = f"start: {' | '.join(map(json.dumps, texts))}"
            grammar = Grammar.compile(Guide("grammar", rule), planner.vocabulary)
            return dataclasses.replace(plan(request), grammar=grammar)

        monkeypatch.setattr(planner, "plan", scripted)
        return requests

    return says


@pytest.mark.parametrize("tools", [TOOLS, STRICT])
def test_a_call_that_does_not_fit_is_written_again(client, says, tools):  # noqa: F811
    says("Wait." + call("weather", city="Rome") + call("weather", town="Oslo"))
    choice = chat_both_ways(client, tools=tools)
    kept, corrected = calls(choice)
    assert (choice.message.content, choice.finish_reason, kept) == (
        "Wait.",
        "tool_calls",
        ("weather", {"city": "Rome"}),
    )
    assert corrected in [("weather", {"city": "Paris"}), ("weather", {"city": "Rome"})]


def test_a_strict_call_that_fits_costs_nothing_more_and_the_parse_helper_reads_it(client, says):  # noqa: F811
    class Place(pydantic.BaseModel):
        city: str
        days: int | None

    requests = says(call("Place", city="Oslo", days=None))
    reply = client.chat.completions.parse(model="llm", messages=QUESTION, tools=[openai.pydantic_function_tool(Place)])
    assert reply.choices[0].message.tool_calls[0].function.parsed_arguments == Place(city="Oslo", days=None)
    assert len(requests) == 1 and "strict" not in requests[0].prompt.tools[0]["function"]


def test_a_broken_call_is_stopped_early_and_written_again(client, says):  # noqa: F811
    says("Wait.\n<tool_call>" + "I am not sure. " * 100)
    reply = chat(client, tools=[CLOCK], parallel_tool_calls=False, max_tokens=2000)
    assert (reply.choices[0].message.content, calls(reply.choices[0])) == ("Wait.", [("clock", {})])
    assert reply.usage.prompt_tokens > 100 and 50 < reply.usage.completion_tokens < 1000
    several = chat(client, tools=[CLOCK], parallel_tool_calls=False, max_tokens=100, n=2)
    assert list(map(calls, several.choices)) == [[("clock", {})]] * 2


def test_a_call_that_is_written_again_while_other_choices_run_counts_each_token_once(client, says, monkeypatch):  # noqa: F811
    steps = []
    advance = Choice.advance
    monkeypatch.setattr(Choice, "advance", lambda choice: steps.append(1) or advance(choice))
    requests = says(call("weather", town="Oslo"), "I am not sure. " * 20)
    options = {"n": 6, "temperature": 2, "seed": 1, "max_tokens": 400, "parallel_tool_calls": False}
    *_, last = chat(client, tools=[WEATHER], stream=True, stream_options={"include_usage": True}, **options)
    assert 1 < len(requests) < 7  # so some choices were calls, and some were not
    assert last.usage.completion_tokens == len(steps)


def test_a_call_stands_if_its_lenient_schema_is_wrong(client, says):  # noqa: F811
    says(call("weather", city="Oslo"))
    wrong = {
        "type": "function",
        "function": {"name": "weather", "parameters": {"properties": {"city": {"type": "str"}}}},
    }
    assert calls(chat(client, tools=[wrong]).choices[0]) == [("weather", {"city": "Oslo"})]


def test_only_allowed_tools_are_offered_and_called(client, says):  # noqa: F811
    def allowing(mode, name):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        return chat(client, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False).choices[0]

    requests = says(call("clock"))
    assert calls(allowing("auto", "clock")) == calls(allowing("required", "clock")) == [("clock", {})]
    assert requests[0].prompt.tools == [CLOCK]
    assert calls(allowing("auto", "weather"))[0][0] == calls(allowing("required", "weather"))[0][0] == "weather"
    with pytest.raises(openai.BadRequestError, match="Did you mean 'clock'"):
        allowing("auto", "clok")


def test_a_response_format_leaves_the_model_free_to_call_a_tool(client, says):  # noqa: F811
    options = {"tools": [CLOCK], "response_format": ANSWER, "parallel_tool_calls": False}
    says(call("clock"))
    assert calls(chat_both_ways(client, **options)) == [("clock", {})]
    says("It is Paris.")
    assert json.loads(chat_both_ways(client, **options).message.content) == {"sure": True}


@pytest.mark.parametrize("fault", ["<tool_call>[1]</tool_call>", call("unknown")])
def test_a_call_that_fits_is_kept_when_a_later_one_is_written_again(client, says, fault):  # noqa: F811
    keys = {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"const": 1}}
    parameters = {"properties": {"n": {"enum": list(range(1000))}, "by": keys | {"type": "object"}}}
    says(call("pick", n=731) + fault)
    tools = [{"type": "function", "function": {"name": "pick", "parameters": parameters}}]
    assert calls(chat(client, tools=tools, max_tokens=200).choices[0])[0] == ("pick", {"n": 731})


def test_a_call_that_fits_outlives_a_second_pass_that_is_cut_off(client, says, monkeypatch):  # noqa: F811
    one_reply = ChatCompletion._one_reply
    monkeypatch.setattr(
        ChatCompletion, "_one_reply", lambda *given: dataclasses.replace(one_reply(*given), max_tokens=3)
    )
    says(call("weather", town="Oslo") + call("weather", city="Rome"))
    choice = chat_both_ways(client, tools=TOOLS)
    assert (calls(choice), choice.finish_reason) == ([("weather", {"city": "Rome"})], "length")


def test_a_call_beside_a_format_may_follow_prose_or_be_begun_and_both_passes_count(client, says):  # noqa: F811
    options = {"tools": [CLOCK], "parallel_tool_calls": False}
    forced = chat(client, tool_choice="required", **options)
    requests = says("Let me check.\n" + call("clock"))
    reply = chat(client, response_format=ANSWER, **options)
    assert calls(reply.choices[0]) == [("clock", {})]
    assert reply.usage.completion_tokens > forced.usage.completion_tokens

    says("{}}</tool_call>")
    begun = [*QUESTION, {"role": "assistant", "content": '<tool_call>{"name": "clock", "arguments": '}]
    options |= {"messages": begun, "extra_body": {"continue_final_message": True}}
    assert calls(chat_both_ways(client, response_format={"type": "json_object"}, **options)) == [("clock", {})]
    assert requests[-1].prompt.messages == QUESTION


def test_forced_calls_come_with_the_replys_prefix(client):  # noqa: F811
    begun = [*QUESTION, {"role": "assistant", "content": "Let me see.", "prefix": True}]
    choice = chat_both_ways(client, messages=begun, tools=[CLOCK], tool_choice="required", parallel_tool_calls=False)
    assert (choice.message.content, calls(choice)) == ("Let me see.", [("clock", {})])


NAMES = st.sampled_from("ab")
SCALARS = st.none() | st.booleans() | st.integers(0, 2) | st.just(1.5) | st.text("ab", max_size=2)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner), max_leaves=4)
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])


def _schemas(inner):
    keywords = {
        "type": TYPES | st.lists(TYPES, min_size=1, unique=True),
        "enum": st.lists(VALUES, min_size=1, max_size=3),
        "const": VALUES,
        "anyOf": st.lists(inner, min_size=1, max_size=2),
        "properties": st.dictionaries(NAMES, inner),
        "required": st.lists(NAMES, unique=True),
        "pattern": st.just("^a"),
        "$ref": st.just("#/$defs/Text"),
        **dict.fromkeys(["items", "additionalProperties", "not"], inner),
        **dict.fromkeys(["minimum", "exclusiveMaximum", "minLength", "maxItems"], st.integers(0, 2)),
    }
    keyword = st.sampled_from(sorted(keywords)).flatmap(lambda name: st.tuples(st.just(name), keywords[name]))
    return st.lists(keyword, max_size=3).map(dict)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(VALUES, min_size=4, max_size=4), _schemas(st.recursive(st.booleans(), _schemas, max_leaves=4)))
def test_the_quick_check_never_passes_what_a_full_validator_fails(values, schema):
    schema |= {"$defs": {"Text": {"type": "string"}}}
    for value in values:
        assert not surely_fits(value, schema) or jsonschema.Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize(
    "schema",
    [{"anyOf": [{"$ref": "#"}] * 9}, {"$ref": "#/$defs/Missing"}, {"$ref": "other.json"}, {"type": 5}, {"anyOf": "a"}],
)
def test_the_quick_check_gives_up_on_an_endless_or_wrong_schema(schema):
    assert not surely_fits({}, schema)

"""Four agent frameworks, unmodified, each do tasks of two steps: a call to a tool, and then a typed result.

It needs a running server, and only the frameworks, whose pins are not Parley's. See docs/agents.md.
"""

import argparse
import asyncio
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

KEY = "unused"
MAX_STEPS = 4
calls: list[str] = []


class Temperature(BaseModel):
    city: str
    celsius: int


class Delivery(BaseModel):
    order: str
    days: int


class Seats(BaseModel):
    flight: str
    free: int


def get_temperature(city: str) -> str:
    """Get the current temperature of a city in Celsius."""
    calls.append(city)
    return "17"


def find_delivery_time(order: str) -> str:
    """Find how many days an order needs to arrive."""
    calls.append(order)
    return json.dumps({"order": order, "days": 6})


def free_seats(flight: str) -> str:
    """Count the free seats on a flight."""
    calls.append(flight)
    return "14 seats are free."


@dataclass
class Task:
    question: str
    tool: Callable[..., str]
    expected: BaseModel


TASKS = [
    Task("What is the temperature in Lisbon?", get_temperature, Temperature(city="Lisbon", celsius=17)),
    Task("When will order B52 arrive?", find_delivery_time, Delivery(order="B52", days=6)),
    Task("How many seats are free on flight TP910?", free_seats, Seats(flight="TP910", free=14)),
]


def with_openai_agents(url: str, model: str, task: Task) -> Any:
    import agents
    from openai import AsyncOpenAI

    agents.set_default_openai_client(AsyncOpenAI(base_url=url, api_key=KEY))
    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        name="helper",
        model=model,
        model_settings=agents.ModelSettings(temperature=0),
        tools=[agents.function_tool(task.tool)],
        output_type=type(task.expected),
    )
    return asyncio.run(agents.Runner.run(agent, task.question, max_turns=MAX_STEPS)).final_output


def with_langchain(url: str, model: str, task: Task) -> Any:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=model, base_url=url, api_key=KEY, temperature=0)
    agent = create_agent(chat, [task.tool], response_format=type(task.expected))
    messages = [{"role": "user", "content": task.question}]
    return agent.invoke({"messages": messages}, {"recursion_limit": 2 * MAX_STEPS})["structured_response"]


def with_pydantic_ai(url: str, model: str, task: Task) -> Any:
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    chat = OpenAIChatModel(model, provider=OpenAIProvider(base_url=url, api_key=KEY))
    agent = Agent(chat, tools=[task.tool], output_type=type(task.expected), model_settings={"temperature": 0})
    return asyncio.run(agent.run(task.question, usage_limits=UsageLimits(request_limit=MAX_STEPS))).output


def with_litellm(url: str, model: str, task: Task) -> Any:
    import litellm
    from langchain_core.utils.function_calling import convert_to_openai_tool

    kind = type(task.expected)
    options = {"api_base": url, "api_key": KEY, "temperature": 0, "tools": [convert_to_openai_tool(task.tool)]}
    messages: list[Any] = [{"role": "user", "content": task.question}]
    for _ in range(MAX_STEPS):
        reply = litellm.completion(f"openai/{model}", messages, response_format=kind, **options).choices[0].message
        if not reply.tool_calls:
            return kind.model_validate_json(reply.content)
        messages.append(reply)
        for call in reply.tool_calls:
            result = task.tool(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def recognise_an_overlong_prompt(url: str, model: str) -> bool:
    import litellm
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    messages = [{"role": "user", "content": "word " * 300_000}]
    errors = []
    for ask in (
        lambda: litellm.completion(f"openai/{model}", messages, api_base=url, api_key=KEY),
        lambda: ChatOpenAI(model=model, base_url=url, api_key=KEY).invoke(messages),
    ):
        try:
            ask()
        except (litellm.ContextWindowExceededError, ContextOverflowError) as error:
            errors.append(error)
    return len(errors) == 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", default="llm")
    options = parser.parse_args()
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "true"  # or it downloads one
    passed = [recognise_an_overlong_prompt(options.url, options.model)]
    print(f"LiteLLM and LangChain recognise an overlong prompt: {passed[0]}")
    for framework in (with_openai_agents, with_langchain, with_pydantic_ai, with_litellm):
        for task in TASKS:
            calls.clear()
            try:
                result = framework(options.url, options.model, task)
            except Exception as error:
                result = error
            passed.append(result == task.expected and len(calls) == 1)
            verdict = "Passed" if passed[-1] else "FAILED"
            print(f"{verdict}: {framework.__name__}, with calls for {calls}: {result!r:.200}", flush=True)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()

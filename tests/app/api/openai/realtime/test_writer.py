"""Which `tool_choice` a conversation's reply is written with."""

import pytest

from parley.app.api.openai.realtime.requests import ReplyOptions
from parley.app.api.openai.realtime.writer import ChatWriter, chat_options
from parley.app.conversation.history import Line
from parley.app.conversation.reply import Order


def round_of(city):
    return Line("assistant", "", (("id", "weather", f'{{"city": "{city}"}}'),)), Line("tool", "rain", call_id="id")


ASKED = Line("user", "Is it raining?")


@pytest.mark.parametrize(
    ("lines", "insists", "choice"),
    [
        ((ASKED,), False, "required"),
        ((ASKED, *round_of("Rome")), False, "auto"),
        ((ASKED, *round_of("Rome"), *round_of("Oslo")), False, "auto"),
        ((ASKED, *round_of("Rome"), ASKED, *round_of("Rome")), False, "auto"),
        ((ASKED, *round_of("Rome"), *round_of("Rome")), False, "none"),
        ((ASKED, *round_of("Rome"), *round_of("Rome")), True, "required"),
    ],
)
def test_a_model_that_repeats_its_calls_must_speak(lines, insists, choice):
    reply = ReplyOptions(tools=[{"type": "function", "name": "weather"}], tool_choice="required")
    order = Order("llm", lines=lines, writing=chat_options(reply, insists))
    assert ChatWriter(None, "tenant", "session")._body(order)["tool_choice"] == choice

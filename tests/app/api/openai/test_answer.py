"""Reasoning, content and tool calls out of a reply's text."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parley.app.api.openai import call_forms
from parley.app.api.openai.answer import MARKERS, AnswerReader
from parley.app.api.openai.tools import ToolPolicy

CALL = '{"name": "f", "arguments": {"x": "</tool_call>é"}}'
MALFORMED = "malformed"
F, G = ("f", '{"x": "</tool_call>é"}'), ("g", "{}")


def read(pieces, thinking=False, parallel=True):
    reader = AnswerReader(ToolPolicy(recognised=True, guide=None, parallel=parallel), thinking, guided=False)
    results = [reader.read(piece) for piece in pieces] + [reader.read("", "stop")]
    calls = [tuple(call["function"].values()) for result in results for call in result.calls]
    return (
        "".join(result.reasoning for result in results),
        "".join(result.content for result in results),
        (MALFORMED if results[-1].malformed else calls),
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Plain <b> text [1] ", ("", " Plain <b> text [1] ", [])),
        ("\n<think>\na < b\n</think>\n\nYes <think>", ("a < b", "Yes <think>", [])),
        ("<think>cut off", ("cut off", "", [])),
        ("<thin", ("", "<thin", [])),
        (f'Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{{"name": "g"}}', ("", "Wait.", [F, G])),
        (f"<tool_call>{CALL}</tool_call> Done.", ("", "Done.", [F])),
        (f'[TOOL_CALLS] [{CALL}, {{"name": "g", "arguments": {{}}}}]', ("", "", [F, G])),
        (f"[TOOL_CALLS]f[ARGS]{F[1]}[TOOL_CALLS]g[CALL_ID]abc123[ARGS]{{}}", ("", "", [F, G])),
        ('See <tool_call>{"name": "f", "argu', ("", "See", MALFORMED)),
        ("<tool_call>[1]</tool_call>", ("", "", MALFORMED)),
        (r'<tool_call>{"name": "\ud800"}', ("", "", MALFORMED)),
        ("<tool_call>" + "[" * 5000, ("", "", MALFORMED)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_whole_and_letter_by_letter(text, expected):
    assert read([text]) == read(text) == expected


def test_without_parallel_calls_only_the_first_counts():
    assert read([f"<tool_call>{CALL}<tool_call>{CALL}"], parallel=False)[2] == [F]


@given(
    text=st.lists(
        st.sampled_from(
            [*MARKERS, *call_forms.MARKERS, CALL, "analysis", "to=functions.f", " ", "\n", "a", "<", "[", "{}"]
        ),
        max_size=10,
    ).map("".join),
    places=st.lists(st.integers(0, 150), max_size=10),
    thinking=st.booleans(),
)
def test_the_cuts_make_no_difference(text, places, thinking):
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(places), None])]
    assert read(pieces, thinking) == read([text], thinking)

"""Written forms and redaction, on words alone."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parley.app.speech.wording.editor import Editor
from parley.engines.speech.types import (
    RATE,
    Alternative,
    Checkpoint,
    Done,
    Final,
    Partial,
    Saved,
    SpeechRequest,
    Tentative,
    Word,
    Wording,
)

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
CARD = "four one one one, two two two two, three three three three, four four four four"


def checkpoint(segment=0, seconds=0):
    state = {"detector": b"", "position": 0, "floor": 0, "start": None, "quiet_since": None, "scores": b""}
    return Checkpoint(segment=segment, origin=seconds * RATE, **state)


def timed(text, start=0):
    return [Word(word, start + at / 4, start + (at + 1) / 4, 0.9) for at, word in enumerate(text.split())]


def editor(recording=False, resume=None, **wording):
    return Editor(
        SpeechRequest(model="", correlation_id="", recording=recording, resume=resume, wording=Wording(**wording))
    )


def finals(*texts, pause=1, **options):
    editing = editor(**options)
    events = []
    start = 0
    for number, text in enumerate(texts):
        words = timed(text, start)
        events += editing.edit(Final(number, words, "pause", checkpoint(number + 1)))
        start = words[-1].end + pause
    return events + editing.edit(Done(start))[:-1]


def said(*texts, **options):
    return " | ".join(final.text for final in finals(*texts, **options))


@pytest.mark.parametrize(
    ("spoken", "written"),
    [
        ("four one nine one two", "41912"),
        ("It is a hundred and thirty two dollars.", "It is $132."),
        ("A HUNDRED AND THIRTY TWO DOLLARS", "$132"),
        ("twelve hundred dollars and five cents", "$1,200.05"),
        ("one thirty two dollars", "$132"),
        ("I paid 89 dollars, or eighty-two euros", "I paid $89, or €82"),
        ("two point five million dollars", "$2.5 million"),
        ("twenty five thousand, three hundred people", "25,300 people"),
        ("between one hundred and two hundred dollars", "between 100 and $200"),
        ("two twenty dollar bills", "two $20 bills"),
        ("three point oh five percent", "3.05%"),
        ("Seven one five. One, three, nine. Zero seven eight seven.", "715-139-0787."),
        ("call one eight hundred five five five oh one double two", "call 1-800-555-0122"),
        ("it is 715 139 0787", "it is 715-139-0787"),
        ("account number seven one five one three nine zero seven eight seven", "account number 7151390787"),
        ("Oh, four oh seven", "Oh, 407"),
        ("from nine thirty AM to five PM.", "from 9:30 AM to 5 PM."),
        ("eleven a m or two oh five p.m. or one o'clock", "11 AM or 2:05 p.m. or 1 o'clock"),
        ("see you at ten fifteen", "see you at 10:15"),
        ("March twenty second, twenty twenty four", "March 22nd, 2024"),
        ("the third of May nineteen oh five", "the 3rd of May 1905"),
        ("January five nineteen eighty", "January 5 1980"),
        ("in twenty twenty it rained", "in 2020 it rained"),
        ("it is john dot smith at example dot com.", "it is john.smith@example.com."),
        ("j o e ninety nine at Gmail.com", "joe99@gmail.com"),
        ("visit us at harper dot org", "visit us at harper.org"),
        ("ten, twenty, thirty people", "10, 20, 30 people"),
        ("a five-million dollar policy", "a $5,000,000 policy"),
        ("a million dollars, or point five percent", "$1 million, or 0.5%"),
        ("forty five dollars fifty.", "$45.50."),
        ("nineteen ninety nine a month", "19.99 a month"),
        ("three thirty tomorrow, in room three thirty", "3:30 tomorrow, in room 330"),
        ("at one twenty Oak Street", "at 120 Oak Street"),
        ("a thirty second hold", "a 30 second hold"),
        ("press one for sales", "press 1 for sales"),
    ],
)
@pytest.mark.parametrize("option", ["smart_format", "numerals"])
def test_spoken_forms_are_written(spoken, written, option):
    if option == "numerals":
        written = written.replace("two $20", "2 $20")
    assert said(spoken, **{option: True}) == written
    assert said(written, **{option: True}) == written and said(spoken) == spoken


@pytest.mark.parametrize(
    "text",
    [
        "One of them",
        "Can you send me a new one?",
        "which one would you like",
        "no one knows",
        "which one am I",
        "my email address changed at chase.com",
        "just one second",
        "you may first ask",
        "hundreds of people and a few thousand more",
        "that is the point",
        "in 2020 300 people came",
        "100, 200, 300",
        "the dot com boom",
        "Oh oh oh",
        "今天天气很好",
    ],
)
def test_other_words_stay(text):
    assert said(text, smart_format=True) == text == said(text, numerals=True)


def test_two_numbers_side_by_side_stay_two():
    spoken = (
        "five ten minutes",
        "two thousand, three days ago",
        "two, three, four accounts",
        "four one one oh. Two people",
    )
    written = "five 10 minutes | 2000, three days ago | two, three, four accounts | 4110. Two people"
    assert said(*spoken, smart_format=True) == written


def test_a_written_form_spans_its_words_and_no_alternative_reaches_into_it():
    words = timed("I owe twenty one dollars now")
    words[0] = Word("I", 0, 0.25, 0.5, (Alternative(2, ("Iowa",), 1), Alternative(3, ("you",), 2)))
    (final,) = editor(smart_format=True).edit(Final(0, words, "pause", checkpoint(1)))
    assert final.words[2:] == [Word("$21", 0.5, 1.25, 0.9), words[-1]]
    assert final.words[0].alternatives == words[0].alternatives[:1]


def test_a_recording_is_written_across_a_pause_and_a_stream_is_not():
    turns = (
        "Hello.",
        "seven",
        "one five",
        "one three nine zero seven eight seven.",
        "a hundred",
        "and five dollars",
        "Bye.",
    )
    joined = finals(*turns, recording=True, smart_format=True)
    assert [final.text for final in joined] == ["Hello.", "715-139-0787. $105", "Bye."]
    assert [(final.segment, final.checkpoint.segment) for final in joined] == [(0, 1), (1, 2), (2, 3)]
    assert (
        len(finals(*turns, smart_format=True)) == len(finals(*turns, recording=True, smart_format=True, pause=9)) == 7
    )


def test_no_checkpoint_passes_a_final_that_is_held():
    editing = editor(recording=True, numerals=True)
    assert editing.edit(Final(0, timed("four one"), "pause", checkpoint(1))) == []
    assert editing.edit(Saved(checkpoint(1, seconds=2))) == []
    assert [type(event) for event in editing.edit(Saved(checkpoint(1, seconds=6)))] == [Final, Saved]


@pytest.mark.parametrize(
    ("kind", "spoken", "shown"),
    [
        ("numbers", "it is eighty nine dollars, um", "it is # dollars, um"),
        ("numbers", "from nine thirty AM to five PM.", "from # AM to # PM."),
        ("numbers", "I owe $5 since March third, ok", "I owe # since #, ok"),
        ("numbers", "my PIN is five, uh, oh two to nine okay", "my PIN is # okay"),
        ("numbers", "One of them has two cards, so a new one in a second", None),
        ("numbers", "es cuatro uno uno dos gracias", "es # gracias"),
        ("pci", f"my card is {CARD} and it expires May twenty seven", "my card is # and it expires #"),
        ("numbers", "it is double oh seven thanks", "it is # thanks"),
        ("numbers", "four yes seven okay transfer ten from checking", "# okay transfer # from checking"),
        ("pci", "it's four oh oh thanks", "it's # thanks"),
        ("pci", "I placed the order with 4111 1111, sorry, 2222 thanks", "I placed the order with # thanks"),
        ("pci", "the security code on the order is 123.", "the security code on the order is #."),
        ("pci", "my zip is 94110, code's 123.", "my zip is 94110, code's #."),
        ("pci", "four one one, let me see, twenty two it says", "#, let me see, # it says"),
        ("pci", "The expiration date is 10:25.", "The expiration date is #."),
        ("ssn", "I'm on my cell, it's 123-45-6789.", "I'm on my cell, it's #."),
        ("pci", "4111-1111-1111-1111, 12/27 yes", "# yes"),
        ("pci", "it's one two three, I think", "it's #, I think"),
        ("pci", "I paid a hundred and five dollars at nine thirty AM on May 3rd", None),
        ("pci", "my phone number is seven one five one three nine zero seven eight seven", None),
        ("pci", "my social security number is 123-45-6789", None),
        ("pci", f"my order, card {CARD}", "my order, card #"),
        ("ssn", "my social security number is 123-45-6789.", "my social security number is #."),
        ("ssn", "I lost my card, 123 45 6789", "I lost my card, #"),
        ("ssn", f"my card number is {CARD}", None),
    ],
)
def test_each_kind_takes_its_own_secrets(kind, spoken, shown):
    expected = (shown or spoken).replace("#", "[REDACTED]")
    assert said(spoken, redact=(kind,)) == expected


@settings(derandomize=True)
@given(
    kind=st.sampled_from(["numbers", "pci", "ssn"]),
    digits=st.lists(st.sampled_from(DIGITS), min_size=9, max_size=16),
    marks=st.lists(st.sampled_from(["", "", ",", ".", " uh", " |", ". |"]), min_size=16, max_size=16),
    recording=st.booleans(),
    smart_format=st.booleans(),
)
def test_no_digit_gets_out_wherever_the_pauses_fall(kind, digits, marks, recording, smart_format):
    options = {"redact": (kind,), "recording": recording, "smart_format": smart_format}
    turns = f"well it goes {' '.join(map(str.__add__, digits, marks))} thank you".split(" | ")
    shown = [said(*turns, **options)]
    for number, turn in enumerate(turns):
        words = turn.split()
        editing = editor(resume=checkpoint(number) if number else None, **options)
        for count in range(1, len(words) + 1):
            events = Partial(number, timed(" ".join(words[:count]))), Tentative(" ".join(words[:count]))
            shown += [edited.text for event in events for edited in editing.edit(event)]
    assert shown[0].endswith("thank you") and not re.search("|".join([r"\d", *DIGITS]), " ".join(shown))


def test_zeros_go_on_from_segment_to_segment():
    assert said("four oh oh oh", "oh oh", "oh", "oh two", redact=("pci",)) == " | ".join(["[REDACTED]"] * 4)


def test_no_alternative_has_a_secret():
    words = timed("it is free four one nine")
    guesses = Alternative(1, ("three",), 1), Alternative(1, ("tree",), 1), Alternative(2, ("before",), 1)
    words[2] = Word("free", 0.5, 0.75, 0.5, guesses)
    words[3] = Word("four", 0.75, 1, 0.5, (Alternative(1, ("fore",), 1),))
    (final,) = editor(redact=("numbers",)).edit(Final(0, words, "pause", checkpoint(1)))
    assert [each.words for word in final.words for each in word.alternatives] == [("tree",)]


@settings(derandomize=True, max_examples=300)
@given(st.data())
def test_any_words_keep_their_order_and_their_span(data):
    vocabulary = """a and oh o double one second twenty nineteen hundred million trillion point dot com at dollars cents
        May of p m 5 007 ² ٣ . , - # $ 3rd dash percent zero-one a.m."""
    word = st.builds(str.__add__, st.sampled_from(vocabulary.split()), st.sampled_from(["", "", "", ",", "."]))
    words = data.draw(st.lists(word, min_size=1, max_size=12))
    for wording in {"numerals": True}, {"smart_format": True, "redact": ("pci",)}:
        (final,) = finals(" ".join(words), **wording)
        assert [word.start for word in final.words] == [0, *(word.end for word in final.words[:-1])]
        assert final.end == len(words) / 4

"""A call with a speaker on each channel. A asks for the train, B answers before that has ended, and A goes on."""

import numpy as np

from tests.support.audio import packed
from tests.support.models import CLIPS

CHANNELS = np.zeros((14 * 16000, 2), np.int16)
for name, channel, second in (("train", 0, 0), ("garden", 1, 2), ("weather", 0, 8)):
    CHANNELS[second * 16000 :, channel][: len(CLIPS[name].samples)] = CLIPS[name].samples
CALL = packed(CHANNELS, "wav", "pcm_s16le")
TURNS = [("A", "train"), ("B", "roses"), ("A", "morning")]  # who speaks, and a word of it


def has_the_turns(turns):
    """`turns` are pairs of a speaker and a text."""
    turns = list(turns)
    pairs = zip(turns, TURNS, strict=False)
    return len(turns) == len(TURNS) and all(who == own and word in text.lower() for (who, text), (own, word) in pairs)

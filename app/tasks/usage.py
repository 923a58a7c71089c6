"""The units in which work is counted for the API key that asked for it."""

from enum import StrEnum, auto


class Unit(StrEnum):
    REQUESTS = auto()
    PROMPT_TOKENS = auto()
    CACHED_TOKENS = auto()  # they are among the prompt's too
    GENERATED_TOKENS = auto()
    HEARD_SECONDS = auto()
    SPOKEN_SECONDS = auto()
    SPOKEN_CHARACTERS = auto()


Amounts = dict[Unit, float]

# The rate of an API key that each unit counts against, by the rate's name in the configuration.
RATES = {
    Unit.PROMPT_TOKENS: "tokens_per_minute",
    Unit.GENERATED_TOKENS: "tokens_per_minute",
    Unit.HEARD_SECONDS: "audio_seconds_per_minute",
    Unit.SPOKEN_SECONDS: "audio_seconds_per_minute",
}

"""Keeps ingresses apart whose code could misread each other's messages, as during an update of Parley itself.

The version is part of the actor's name, so an ingress never calls a directory of another version, and never learns of
that one's ingresses. A handshake with one shared actor would not do: the first release's has no version to ask for,
and the new ingresses could start no sequence until the old actor had left.
"""

import re
from collections.abc import Iterable

# Raise it with any change to the methods of `Directory`, to a type that they take or give, or to a `Topic`.
VERSION = 3


def actor_name(application: str) -> str:
    return f"{application}-directory-v{VERSION}"


def refusals(application: str, running_actors: Iterable[str]) -> list[str]:
    """A warning for each directory of this application that has another version, given the names of Ray's actors."""
    warnings = []
    for name in running_actors:
        match = re.fullmatch(rf"{re.escape(application)}-directory(?:-v([0-9]+))?", name)
        if not match or name == actor_name(application):
            continue
        theirs = f"version {match[1]}" if match[1] else "no version"
        warnings.append(
            f"Refusing the directory {name!r}: it has {theirs}, and this ingress needs version {VERSION}. "
            "Another release of Parley made it, and it leaves by itself after that release's last ingress. "
            "Until then, the ingresses of each release share correlation IDs and `max_concurrent` only with each other."
        )
    return warnings

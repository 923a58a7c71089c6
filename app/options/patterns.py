"""A JSON schema's `pattern`, as far as llguidance takes it."""

import re
from dataclasses import dataclass

# Look-around, a word boundary or a back-reference, after no backslash that would escape it.
_IRREGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[bB1-9k])")
# An escape, a class and a group's opening are one part each.
_PART = re.compile(r"\[\^\]|\\.|\[(?:\\.|[^\]\\])*+\]?|\((?:\?:|\?P?<\w+>)?|.", re.DOTALL)
MAX_READ_CHARACTERS = 4096  # of one schema's patterns, since reading them part by part is slow


class Patterns:
    """Those of one schema."""

    def __init__(self) -> None:
        self._characters_left = MAX_READ_CHARACTERS

    def regular(self, pattern: str) -> str | None:
        """In llguidance's spelling, or None if no grammar can hold it."""
        if _IRREGULAR.search(pattern):
            return None
        is_plain = "^" not in pattern[1:] and "$" not in pattern[:-1]
        if is_plain or len(pattern) > self._characters_left:
            return pattern
        self._characters_left -= len(pattern)
        parts = [r"[\s\S]" if part == "[^]" else part for part in _PART.findall(pattern)]  # JavaScript's any character
        return "".join(parts) if _has_anchors_only_at_edges(parts) else None


@dataclass(slots=True)
class _Group:
    begun: bool  # something stands before it
    ended: bool = False  # one of its branches has `$`
    anchored: bool = False


def _has_anchors_only_at_edges(parts: list[str]) -> bool:
    """Nothing may stand before a `^` or after a `$`, even outside its group, and such a group cannot repeat."""
    groups = [_Group(begun=False)]
    begun = ended = False
    for part, following in zip(parts, [*parts[1:], ""], strict=True):
        if part == "|":
            groups[-1].ended |= ended
            begun, ended = groups[-1].begun, False
        elif part == ")" and len(groups) > 1:
            closed = groups.pop()
            if closed.anchored and following in ("*", "+", "?", "{"):
                return False
            groups[-1].anchored |= closed.anchored
            begun, ended = True, ended or closed.ended
        elif ended or (part == "^" and begun):
            return False
        elif part.startswith("("):
            groups.append(_Group(begun))
        else:
            groups[-1].anchored |= part in ("^", "$")
            begun, ended = True, part == "$"
    return True

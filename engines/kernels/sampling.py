"""Choosing a token from each row of logits, with no sort. `pick` in `text/sampling.py` is the plain reference.

A row is sampled by one thread, and its sums run in an order that its length alone decides.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba import float32, float64, int32

from parley.engines.kernels.pointers import from_bits, to_bits
from parley.engines.kernels.rowwise import ANY_ORDER, exp, largest, largest_magnitude
from parley.engines.kernels.target import kernel
from parley.engines.kernels.team import Member, assemble, join, size_of, take, taken

SPAN = 128  # tokens that one vector loop looks at, before a scalar loop goes through them
LIGHTEST = 1e-37  # a weight below this counts as 0
NO_TOKEN = -1  # all are masked


class Rules(NamedTuple):
    """How to choose, with one item of each array for each token that is wanted."""

    row: np.ndarray
    temperature: np.ndarray  # 0 is greedy
    top_k: np.ndarray
    top_p: np.ndarray
    min_p: np.ndarray
    draw: np.ndarray  # from [0, 1)


@kernel(fastmath=ANY_ORDER)
def _mass(weights: np.ndarray, floor: Any) -> float:
    """The sum of the weights that reach `floor`."""
    total = 0.0
    for i in range(len(weights)):
        total += float64(weights[i] if weights[i] >= floor else float32(0))
    return total


@kernel()
def _count(weights: np.ndarray, floor: Any) -> int:
    total = int32(0)
    for i in range(len(weights)):
        total = int32(total + (weights[i] >= floor))
    return total


@kernel()
def _measure(weights: np.ndarray, floor: Any, by_mass: bool) -> float:
    return _mass(weights, floor) if by_mass else float64(_count(weights, floor))


@kernel()
def _gather(weights: np.ndarray, floor: Any, room: np.ndarray) -> int:
    """Copy the weights that reach `floor` to the start of `room`, and count them."""
    count = 0
    for first in range(0, len(weights), SPAN):
        span = weights[first : first + SPAN]
        if _count(span, floor):
            for weight in span:
                room[count] = weight
                count += weight >= floor
    return count


@kernel()
def _cutoff(weights: np.ndarray, floor: Any, wanted: float, by_mass: bool, room: np.ndarray) -> Any:
    """The highest floor that leaves `wanted` tokens, or that much mass. It is no lower than `floor`."""
    # Few tokens are heavy, so a rough floor leaves a short list, and the exact one is found in that.
    rough = max(floor, float32(1 / 64))
    while rough > floor and _measure(weights, rough, by_mass) < wanted:
        rough = max(floor, rough * float32(1 / 16))
    heavy = room[: _gather(weights, rough, room)]

    enough = np.int64(to_bits(rough))
    too_high = to_bits(float32(1)) + 1
    while too_high - enough > 1:
        middle = (enough + too_high) >> 1
        if _measure(heavy, from_bits(middle), by_mass) >= wanted:
            enough = middle
        else:
            too_high = middle
    return from_bits(enough)


@kernel()
def _token_at(weights: np.ndarray, floor: Any, mass: float) -> int:
    """The first token at which the weights that reach `floor` add up to `mass`."""
    token = NO_TOKEN
    for first in range(0, len(weights), SPAN):
        span = weights[first : first + SPAN]
        span_mass = _mass(span, floor)
        if span_mass < mass:
            mass -= span_mass
            continue
        for i in range(len(span)):
            if span[i] >= floor:
                token = first + i
                mass -= span[i]
                if mass <= 0:
                    return token
    return token


@kernel()
def _pick(logits: np.ndarray, rules: Rules, number: int, room: np.ndarray) -> int:
    """A sampled row's logits are replaced by weights, of which the top token's is 1."""
    top = largest(logits)
    if top == -np.inf:
        return NO_TOKEN
    temperature = float32(rules.temperature[number])
    if not temperature:
        return _first_reaching(logits, top)

    weights = logits
    for i in range(len(logits)):
        weights[i] = exp((logits[i] - top) / temperature) if logits[i] < top else float32(1)
    floor = float32(max(LIGHTEST, rules.min_p[number]))
    if 0 < rules.top_k[number] < len(weights):
        floor = _cutoff(weights, floor, rules.top_k[number], np.bool_(False), room)
    if rules.top_p[number] < 1:
        floor = _cutoff(weights, floor, rules.top_p[number] * _mass(weights, floor), np.bool_(True), room)
    token = _token_at(weights, floor, rules.draw[number] * _mass(weights, floor))
    return _first_reaching(weights, float32(1)) if token == NO_TOKEN else token  # the sums' last bits differed


@kernel()
def _first_reaching(row: np.ndarray, floor: Any) -> int:
    first = 0
    while first + SPAN < len(row) and not _count(row[first : first + SPAN], floor):
        first += SPAN
    while first + 1 < len(row) and row[first] < floor:
        first += 1
    return first


@kernel()
def _pick_as_member(member: Member, logits: np.ndarray, rules: Rules, room: np.ndarray, tokens: np.ndarray) -> None:
    while take(member, len(tokens), np.int64(1)):
        number = taken(member)
        tokens[number] = _pick(logits[int(rules.row[number])], rules, number, room[member.number])


@kernel(parallel=True)
def _pick_together(team: np.ndarray, logits: np.ndarray, rules: Rules, room: np.ndarray, tokens: np.ndarray) -> None:
    for number in numba.prange(assemble(team)):
        join(team, np.int64(number))
        _pick_as_member(Member(team, np.int64(number)), logits, rules, room, tokens)


@kernel(allocates=True)
def pick_tokens(team: np.ndarray, logits: np.ndarray, rules: Rules) -> np.ndarray:
    """A token for each of the rules, or NO_TOKEN. The rows that are sampled are overwritten."""
    tokens = np.empty(len(rules.row), np.int64)
    room = np.empty((size_of(team), logits.shape[1] + 1), np.float32)
    if len(tokens) == 1:
        tokens[0] = _pick(logits[int(rules.row[0])], rules, np.int64(0), room[0])
    else:
        _pick_together(team, logits, rules, room, tokens)
    return tokens


@kernel(allocates=True)
def finite_rows(logits: np.ndarray) -> np.ndarray:
    finite = np.empty(len(logits), np.bool_)
    for row in range(len(logits)):
        finite[row] = largest_magnitude(logits[row]) < np.inf
    return finite

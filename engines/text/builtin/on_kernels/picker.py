"""Sampling on the vector kernels."""

import numpy as np

from parley.engines.kernels import sampling as kernels
from parley.engines.kernels.team import new_team
from parley.engines.runtime.compute import Pass
from parley.engines.text import sampling

SLICE_LOGITS = 4 << 20  # between pauses: some milliseconds


class KernelPicker(sampling.Picker):
    """All rows at once, on all cores."""

    def __init__(self) -> None:
        # The kernels compile on their first call, which should not be a user's.
        logits = np.zeros((1, 1), np.float32)
        kernels.finite_rows(logits)
        kernels.pick_tokens(new_team(), logits, kernels.Rules(*np.zeros((len(kernels.Rules._fields), 1))))

    def finite_rows(self, logits: np.ndarray) -> list[bool]:
        return kernels.finite_rows(np.ascontiguousarray(logits)).tolist()

    def pick(self, logits: np.ndarray, queries: dict[int, sampling.TokenQuery]) -> Pass[list[int | None]]:
        logits = np.ascontiguousarray(logits)
        table = np.array([(row, *_rule(query)) for row, query in queries.items()], np.float64)
        slice_rows = max(1, SLICE_LOGITS // logits.shape[1])
        tokens = []
        for first in range(0, len(table), slice_rows):
            if first:
                yield None
            rules = kernels.Rules(*np.ascontiguousarray(table[first : first + slice_rows].T))
            tokens += kernels.pick_tokens(new_team(), logits, rules).tolist()
        return [None if token == kernels.NO_TOKEN else token for token in tokens]


def _rule(query: sampling.TokenQuery) -> tuple[float, int, float, float, float]:
    options = query.plan.options
    if sampling.is_greedy(options):
        return 0.0, 0, 1.0, 0.0, 0.0
    return options.temperature, options.top_k, options.top_p, options.min_p, query.draw

"""Greedy decoding of a transducer, with durations (TDT) or without (RNN-T), for many clips in step."""

from typing import NamedTuple

import numpy as np

from parley.engines.kernels.linear import product
from parley.engines.kernels.rowwise import copy, lstm_cell, softmax
from parley.engines.kernels.target import kernel

STEPS_PER_CALL = 32


class Transducer(NamedTuple):
    """The prediction and joint networks. `gates`, `predictor` and `joint` are packed matrices."""

    embeddings: np.ndarray  # [token, size]
    gates: np.ndarray  # for each layer of the LSTM, from its input and its hidden state side by side
    predictor: np.ndarray  # from the LSTM's output to the prediction
    joint: np.ndarray  # to the tokens' logits, and then the durations'
    durations: np.ndarray  # how many frames each duration skips; empty for an RNN-T
    blank: int
    max_symbols_per_frame: int


class Cursors(NamedTuple):
    """Where decoding stands. Each array has a row for each cursor, which moves over the frames of one clip."""

    origins: np.ndarray  # where its clip starts in the encoder's output
    frames: np.ndarray  # its present frame, counted from the origin
    limits: np.ndarray  # the frame at which it stops
    symbols: np.ndarray  # how many tokens it has emitted at its present frame
    biases: np.ndarray  # to add to the tokens' logits
    states: np.ndarray  # [cursor, part, size]: the prediction, then each LSTM layer's hidden state and cell


@kernel()
def _argmax(row: np.ndarray) -> int:
    best = 0
    top = row[0]
    for i in range(len(row)):
        if row[i] > top:
            best = i
            top = row[i]
    return best


@kernel()
def two_likeliest(logits: np.ndarray) -> tuple[int, int, float, float]:
    """The best and the second token, and their log-probabilities. Overwrites the logits."""
    best = _argmax(logits)
    top = logits[best]
    logits[best] = -np.inf
    second = _argmax(logits)
    lead = top - logits[second]
    logits[best] = top
    softmax(logits)
    logprob = np.log(np.float64(logits[best]))
    return best, second, logprob, logprob - lead


@kernel(allocates=True)
def predict(team: np.ndarray, net: Transducer, tokens: np.ndarray, rows: np.ndarray, states: np.ndarray) -> None:
    """The prediction network: update `states[rows[i]]`, in place, with `tokens[i]`."""
    size = states.shape[2]
    x = np.empty((len(rows), 2 * size), np.float32)
    outputs = np.empty((len(rows), size), np.float32)
    for layer in range(len(net.gates)):
        hidden = 2 * layer + 1
        cell = 2 * layer + 2
        for i, row in enumerate(rows):
            copy(outputs[i] if layer else net.embeddings[tokens[i]], x[i])
            copy(states[row, hidden], x[i, size:])
        gates = product(team, x, net.gates[layer])
        for i, row in enumerate(rows):
            lstm_cell(gates[i], states[row, cell], states[row, hidden])
            copy(states[row, hidden], outputs[i])
    predicted = product(team, outputs, net.predictor)
    for i, row in enumerate(rows):
        copy(predicted[i, :size], states[row, 0])


@kernel(allocates=True)
def joint(team: np.ndarray, net: Transducer, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The joint network. Each row of `sums` is an encoded frame plus a prediction, and is overwritten.

    Returns each row's logits, of which the tokens' come first, and how many frames it skips.
    """
    for row in sums:
        for i in range(len(row)):
            row[i] = np.float32(0) if row[i] < 0 else row[i]
    logits = product(team, sums, net.joint)
    vocabulary = len(net.embeddings)
    skips = np.zeros(len(sums), np.int64)
    if not len(net.durations):
        return logits, skips
    for i in range(len(sums)):
        duration_logits = logits[i, vocabulary : vocabulary + len(net.durations)]
        skips[i] = net.durations[_argmax(duration_logits)]
    return logits, skips


@kernel(allocates=True)
def _step(
    team: np.ndarray, net: Transducer, encoded: np.ndarray, cursors: Cursors, rank: int, steps: np.ndarray
) -> int:
    """Move each cursor that has not reached its limit, and write its step into `steps`. Returns how many moved."""
    rows = np.empty_like(cursors.frames)
    sums = np.empty((len(rows), encoded.shape[1]), np.float32)
    moving = 0
    for row in range(len(rows)):
        if cursors.frames[row] < cursors.limits[row]:
            frame = cursors.origins[row] + cursors.frames[row]
            for i in range(encoded.shape[1]):
                sums[moving, i] = encoded[frame, i] + cursors.states[row, 0, i]
            rows[moving] = row
            moving += 1
    if not moving:
        return 0

    logits, skips = joint(team, net, sums[:moving])
    tokens = np.empty_like(cursors.frames)
    emitting = 0  # the cursors that emit a token are gathered at the start of `rows` and `tokens`
    for i in range(moving):
        row = rows[i]
        token_logits = logits[i, : len(net.embeddings)]
        for token in range(len(token_logits)):
            token_logits[token] += cursors.biases[row, token]
        best, second, logprob, second_logprob = two_likeliest(token_logits)
        token = second if rank else best
        skip = skips[i]

        steps[i, 0] = row
        steps[i, 1] = token
        steps[i, 2] = cursors.frames[row]
        steps[i, 3] = skip
        steps[i, 4] = second_logprob if rank else logprob
        steps[i, 5] = logprob - second_logprob

        if token != net.blank:
            rows[emitting] = row
            tokens[emitting] = token
            emitting += 1
        if token == net.blank or cursors.symbols[row] + 1 >= net.max_symbols_per_frame:
            skip = max(skip, 1)
        cursors.frames[row] += skip
        cursors.symbols[row] = 0 if skip else cursors.symbols[row] + 1
    if emitting:
        predict(team, net, tokens[:emitting], rows[:emitting], cursors.states)
    return moving


@kernel(allocates=True)
def decode_steps(
    team: np.ndarray, net: Transducer, encoded: np.ndarray, cursors: Cursors, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """Move the cursors by up to STEPS_PER_CALL steps. With a `rank` of 1, the first takes the second-best token.

    Returns the steps, and the cursors' states before each. A step has a row for each cursor that moved: the cursor,
    the token, the frame, the frames to skip, the log-probability, and the best token's lead over the second.
    """
    steps = np.empty((STEPS_PER_CALL * len(cursors.frames), 6))
    history = np.empty((STEPS_PER_CALL, *cursors.states.shape), np.float32)
    written = 0
    for number in range(STEPS_PER_CALL):
        copy(cursors.states.reshape(-1), history[number].reshape(-1))
        moved = _step(team, net, encoded, cursors, 0 if number else rank, steps[written:])
        if not moved:
            return steps[:written], history[:number]
        written += moved
    return steps[:written], history

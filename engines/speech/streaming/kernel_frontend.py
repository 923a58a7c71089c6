"""Resampling and voice detection on the vector kernels. All streams of one format share a call, without the GIL."""

import itertools
from collections import defaultdict

import numpy as np
import torch

from parley.engines.kernels import resampling, silero
from parley.engines.kernels.packing import as_panels
from parley.engines.kernels.silero import BLOCK, QUARTER, WINDOW
from parley.engines.kernels.target import aligned_zeros
from parley.engines.kernels.team import MAX_MEMBERS, new_team
from parley.engines.speech.streaming.audio import G711
from parley.engines.speech.streaming.detector import (
    BINS,
    COMFORT_NOISE,
    CONTEXT,
    DEAD_BELOW,
    DEAF_FROM,
    FRAME,
    FRESH_STATE,
    STATE_BYTES,
    STRIDES,
    Frontend,
    Scored,
    read_weights,
)
from parley.engines.speech.streaming.resampling import Excerpt, Format, format_of
from parley.engines.speech.types import MAX_RATE, RATE, SAMPLE_BYTES

# The pool's threads spin for a while after each call, which would cost more than a smaller batch does.
TOGETHER_FROM_FRAMES = 768
BIN_ORDER = [*range(0, BINS - 1, 2), *range(1, BINS, 2), BINS - 1]


def load() -> Frontend:
    """On the thread that will use it. The kernels compile on their first call, which should not be a user's."""
    detector = KernelDetector()
    silence = Excerpt(format_of(RATE, "pcm_s16le"), bytearray(2), 0, 0, CONTEXT + FRAME)
    resample(silence)
    for streams in (1, TOGETHER_FROM_FRAMES):
        detector.score([silence] * streams, [FRESH_STATE] * streams)
    return Frontend(detector, resample)


def resample(excerpt: Excerpt) -> np.ndarray:
    resampler = _resampler_for(excerpt.format)
    data = np.frombuffer(excerpt.data, np.uint8)
    count = excerpt.end - excerpt.start
    room = resampling.scratch_size(resampler)
    return resampling.resample(resampler, data, excerpt.origin, excerpt.start, count, room)


class KernelDetector:
    def __init__(self) -> None:
        self._network = _pack(read_weights())
        members = MAX_MEMBERS  # a part that is never used takes no memory
        spectra = BLOCK * silero.STEPS
        most_inputs = resampling.scratch_size(_resampler_for(format_of(MAX_RATE, "pcm_f32le")))
        self._scratch = silero.Scratch(
            inputs=aligned_zeros((members, most_inputs)),
            samples=aligned_zeros((members, 2 * FRAME)),
            folded=aligned_zeros((members, 4, spectra, QUARTER + 16)),
            parts=aligned_zeros((members, 4, spectra, QUARTER)),
            layers=aligned_zeros((members, 2, BLOCK, silero.ROW)),
        )

    def score(self, excerpts: list[Excerpt], states: list[bytes]) -> list[Scored]:
        by_format: dict[Format, list[int]] = defaultdict(list)
        for number, excerpt in enumerate(excerpts):
            by_format[excerpt.format].append(number)
        if len(by_format) == 1:
            return self._score_alike(excerpts, states)
        results: dict[int, Scored] = {}
        for numbers in by_format.values():
            scored = self._score_alike([excerpts[n] for n in numbers], [states[n] for n in numbers])
            results.update(zip(numbers, scored, strict=True))
        return [results[number] for number in range(len(excerpts))]

    def _score_alike(self, excerpts: list[Excerpt], states: list[bytes]) -> list[Scored]:
        batch = _batch_of(excerpts, states)
        run = silero.score_together if len(batch.scores) >= TOGETHER_FROM_FRAMES else silero.score_alone
        run(new_team(), self._network, batch, self._scratch)
        scores = batch.scores.tolist()
        after = batch.after.data.cast("B")
        return [
            Scored(scores[start:end], after[start * STATE_BYTES : end * STATE_BYTES])
            for start, end in itertools.pairwise(batch.bounds.tolist())
        ]


def _resampler_for(form: Format) -> resampling.Resampler:
    levels = G711["alaw" if form.encoding == "alaw" else "mulaw"]
    runs = resampling.plan_runs(form.filters.shape[1])
    return resampling.Resampler(SAMPLE_BYTES[form.encoding], levels, form.rate, RATE, form.filters, runs)


def _batch_of(excerpts: list[Excerpt], states: list[bytes]) -> silero.Batch:
    formats, data, origins, starts, ends = zip(*excerpts, strict=True)
    sizes = np.array(list(map(len, data)))
    streams = np.empty((len(excerpts), 5), np.int64)
    streams[:, silero.DATA_END] = sizes.cumsum()
    streams[:, silero.DATA_START] = streams[:, silero.DATA_END] - sizes
    streams[:, silero.ORIGIN] = origins
    streams[:, silero.POSITION] = np.array(starts) + CONTEXT
    streams[:, silero.FRAMES] = (ends - streams[:, silero.POSITION]) // FRAME
    owners = np.arange(len(excerpts)).repeat(streams[:, silero.FRAMES])
    return silero.Batch(
        resampler=_resampler_for(formats[0]),
        data=np.frombuffer(bytearray().join(data), np.uint8),
        streams=streams,
        bounds=np.concatenate([[0], streams[:, silero.FRAMES].cumsum()]),
        owners=owners,
        before=np.frombuffer(bytearray().join(states), np.float32).reshape(len(excerpts), 2 * silero.SIZE),
        features=np.empty((len(owners), silero.SIZE), np.float32),
        after=np.empty((len(owners), 2 * silero.SIZE), np.float32),
        scores=np.empty(len(owners), np.float32),
    )


def _pack(weights: dict[str, torch.Tensor]) -> silero.Network:
    # The model's first layer is a Fourier transform, so its real weights for 0 Hz are the window.
    window = weights["stft_conv.weight"][0, 0]
    bases, last_basis = _folded_bases()
    weights = weights | {"conv1.weight": weights["conv1.weight"][:, BIN_ORDER]}
    convolutions = (
        silero.Layer(as_panels(weights[f"{name}.weight"].mT.flatten(1)), weights[f"{name}.bias"].numpy())
        for name in STRIDES
    )
    gates = torch.cat([weights["lstm_cell.weight_ih"], weights["lstm_cell.weight_hh"]], 1)
    gates_bias = weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]
    return silero.Network(
        window=np.append(window.numpy(), np.float32(0)),
        bases=bases,
        last_basis=last_basis,
        convolutions=tuple(convolutions),
        strides=np.array(list(STRIDES.values())),
        gates=silero.Layer(as_panels(gates), gates_bias.numpy()),
        output=weights["final_conv.weight"].flatten().numpy(),
        output_bias=weights["final_conv.bias"].item(),
        comfort_noise=COMFORT_NOISE,
        dead_below=DEAD_BELOW,
        deaf_from=DEAF_FROM,
    )


def _folded_bases() -> tuple[np.ndarray, np.ndarray]:
    """The transform of the four parts of a folded window, and of the last bin."""
    angles = 2 * torch.pi / WINDOW * torch.arange(BINS, dtype=torch.float64)[:, None] * torch.arange(QUARTER + 1)
    shares = torch.ones(QUARTER + 1)
    shares[[0, -1]] = 0.5  # the fold counts its two ends twice
    real = (angles.cos() * shares).float()
    imaginary = (angles.sin() * shares).float()
    parts = [as_panels(part) for part in (real[:-1:2], imaginary[:-1:2], real[1::2], imaginary[1::2])]
    bases = aligned_zeros((len(parts), *parts[0].shape))
    bases[:] = parts
    return bases, real[-1].numpy()

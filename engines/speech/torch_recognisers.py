"""The recognisers on transformers' own layers: for GPUs, for processors without kernels, and as the reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

from engines.compute import Pass
from engines.speech.hotwords import CtcDecoder, Decoder
from engines.speech.mel import LogMel
from engines.speech.paths import Decoded, Emission, Path, choose_forks, collapse, splice
from engines.speech.recogniser import PASS_SECONDS, Heard, Hints, Speller, with_rivals

STEPS_PER_SYNC = 8

Paths = tuple[list[Decoded], Callable[[int], Decoder]]  # the greedy ones, and a way to search a clip again


class TorchRecogniser(ABC):
    path, detects_language, context_seconds = "torch", False, 0.0

    def __init__(self, model: Any, speller: Speller, batched: bool | None = None) -> None:
        """A CPU takes clips one by one, since a batch would change torch's rounding and gain nothing."""
        self._model, self._speller, self.languages = model, speller, speller.alphabet.languages
        self._batched = model.device.type != "cpu" if batched is None else batched
        self.pass_seconds = PASS_SECONDS[model.device.type]

    def transcribe(self, clips: list[np.ndarray], hints: Sequence[Hints]) -> Pass[list[Heard]]:
        batches: dict[int, list[int]] = {}
        for index, clip in enumerate(clips):  # lengths within a factor of two, so that little is padding
            batches.setdefault(len(clip).bit_length() if self._batched else index, []).append(index)
        heard: dict[int, Heard] = {}
        for batch in batches.values():
            own_clips, own_hints = [clips[index] for index in batch], [hints[index] for index in batch]
            biases = torch.from_numpy(self._speller.biases(own_hints)).to(self._model.device, non_blocking=True)
            decoded, decoder = yield from self._recognise(own_clips, biases, with_rivals(own_hints))
            heard |= zip(batch, (yield from self._speller.finish(decoded, own_clips, own_hints, decoder)), strict=True)
        return [heard[index] for index in range(len(clips))]

    @abstractmethod
    def _recognise(self, clips: list[np.ndarray], biases: torch.Tensor, rivals: set[int]) -> Pass[Paths]: ...

    def _collapse(self, logits: torch.Tensor, real: torch.Tensor, biases: torch.Tensor, rivals: set[int]) -> Paths:
        everything, blank = (logits.float() + biases[:, None]).log_softmax(-1), self._model.config.pad_token_id
        (logprobs, tokens), lengths = (each.cpu().numpy() for each in everything.topk(2)), real.sum(1).tolist()
        paths = [collapse(tokens[row, :n], logprobs[row, :n], blank, row in rivals) for row, n in enumerate(lengths)]
        return paths, lambda row: CtcDecoder(everything[row, : lengths[row]].cpu().numpy(), blank)


class Wav2Vec2(TorchRecogniser):
    def __init__(self, model: Any, speller: Speller, normalise: bool = True, batched: bool | None = None) -> None:
        super().__init__(model, speller, batched)
        self._normalise = normalise
        parametrize.remove_parametrizations(model.wav2vec2.encoder.pos_conv_embed.conv, "weight")

    def _recognise(self, clips: list[np.ndarray], biases: torch.Tensor, rivals: set[int]) -> Pass[Paths]:
        body, stable = self._model.wav2vec2, self._model.config.do_stable_layer_norm
        features = []
        for clip in clips:  # never padded: the first layer normalises over all of its input
            samples = (clip - clip.mean()) / np.sqrt(clip.var() + 1e-7) if self._normalise else clip
            x = torch.tensor(samples).to(self._model.device, self._model.dtype, non_blocking=True)[None, None]
            for convolution in body.feature_extractor.conv_layers:
                x = convolution(x)
                yield
            features.append(body.feature_projection(x.mT)[0][0])

        hidden = pad_sequence(features, batch_first=True)
        real = pad_sequence([torch.ones(len(own), dtype=torch.bool) for own in features], True).to(hidden.device)
        hidden = hidden + body.encoder.pos_conv_embed(hidden)
        hidden = hidden if stable else body.encoder.layer_norm(hidden)
        for layer in body.encoder.layers:
            hidden = layer(hidden, attention_mask=real[:, None, None] if len(clips) > 1 else None)
            yield
        logits = self._model.lm_head(body.encoder.layer_norm(hidden) if stable else hidden)
        return self._collapse(logits, real, biases, rivals)


class Parakeet(TorchRecogniser):
    def __init__(self, model: Any, speller: Speller, batched: bool | None = None) -> None:
        super().__init__(model, speller, batched)
        self._mel = LogMel(model.config.encoder_config.num_mel_bins, model.device)

    def _recognise(self, clips: list[np.ndarray], biases: torch.Tensor, rivals: set[int]) -> Pass[Paths]:
        encoder = self._model.encoder
        features, real = self._mel(clips)
        hidden = encoder.subsampling(features.to(self._model.dtype), real) * encoder.input_scale
        positions = encoder.encode_positions(hidden)
        real = real[:, :: encoder.config.subsampling_factor]
        for layer in encoder.layers:
            hidden = layer(hidden, (real[:, None] & real[..., None])[:, None], positions)
            yield
        if self._model.config.model_type == "parakeet_ctc":
            return self._collapse(self._model.ctc_head(hidden), real, biases, rivals)
        return self._transduce(self._model.encoder_projector(hidden), real.sum(1), biases, rivals)

    def _transduce(self, encoded: torch.Tensor, lengths: torch.Tensor, biases: torch.Tensor, rivals: set[int]) -> Paths:
        blank, rows = self._model.config.blank_token_id, torch.arange(len(encoded), device=encoded.device)
        start, counts = _predict(self._model, torch.full_like(rows, blank), None), lengths.tolist()
        paths, memories = self._walk(encoded, biases, rows, torch.zeros_like(rows), lengths, start)
        branches: list[Path] = []
        if forks := choose_forks(paths, counts, rivals):
            clips, steps, frames, limits = torch.tensor(forks, device=encoded.device).T
            memory = torch.stack(memories, 1)[:, steps, clips].contiguous()
            branches, _ = self._walk(encoded, biases[clips], clips, frames, limits, memory, rank=1)

        def decoder(row: int) -> Decoder:
            return _OneClip(self._model, encoded[row, : counts[row]], biases[row], start[:, row])

        return splice(paths, forks, branches, blank), decoder

    def _walk(
        self,
        encoded: torch.Tensor,
        biases: torch.Tensor,
        clips: torch.Tensor,
        frames: torch.Tensor,
        limits: torch.Tensor,
        memory: torch.Tensor,
        rank: int = 0,
    ) -> tuple[list[Path], list[torch.Tensor]]:
        """Greedy decoding of all rows in step, but for a first token of this `rank`. Also the memory before each step.

        The host looks only now and then whether they have ended.
        """
        config, stalled = self._model.config, torch.zeros_like(frames)
        durations = torch.tensor(config.durations, device=encoded.device)
        history: list[torch.Tensor] = []
        memories = []
        while not history or len(history) % STEPS_PER_SYNC or bool((frames < limits).any()):
            memories.append(memory)
            logits = self._model.joint(memory[0], encoded[clips, frames.clamp(max=encoded.shape[1] - 1)]).float()
            logprobs, two = (logits[:, : config.vocab_size] + biases).log_softmax(-1).topk(2)
            tokens, skips = two[:, rank], durations[logits[:, config.vocab_size :].argmax(-1)]
            columns = frames < limits, tokens, frames, skips, logprobs[:, rank], logprobs[:, 0] - logprobs[:, 1]
            history.append(torch.stack(columns, -1))

            spoke = tokens != config.blank_token_id
            memory = torch.where(spoke[:, None], _predict(self._model, tokens, memory), memory)
            skips = skips.maximum((~spoke | (stalled + 1 >= config.max_symbols_per_step)).long())
            stalled = torch.where(skips == 0, stalled + 1, 0)
            frames, rank = frames + skips, 0
        paths = [
            [Emission(int(token), int(frame), int(skip), *rest) for real, token, frame, skip, *rest in steps if real]
            for steps in torch.stack(history, 1).tolist()
        ]
        return paths, memories


class _OneClip:
    """For hotwords. On a GPU, each of its steps waits for the device."""

    merges_repeats = False

    def __init__(self, model: Any, encoded: torch.Tensor, bias: torch.Tensor, start: torch.Tensor) -> None:
        self._model, self._encoded, self._bias = model, encoded, bias
        self.frames, self.blank, self.start = len(encoded), model.config.blank_token_id, start

    def look(self, frame: int, states: list[Any]) -> tuple[np.ndarray, Sequence[int]]:
        config = self._model.config
        logits = self._model.joint(torch.stack(states)[:, 0], self._encoded[frame].expand(len(states), -1)).float()
        skips = [config.durations[choice] for choice in logits[:, config.vocab_size :].argmax(-1).tolist()]
        return (logits[:, : config.vocab_size] + self._bias).log_softmax(-1).cpu().numpy(), skips

    def after(self, states: list[Any], tokens: list[int]) -> Sequence[Any]:
        return _predict(self._model, torch.tensor(tokens, device=self._bias.device), torch.stack(states, 1)).unbind(1)


def _predict(model: Any, tokens: torch.Tensor, memory: torch.Tensor | None) -> torch.Tensor:
    """A memory is the predictor's output, then its layers' hidden states, then their cells."""
    decoder = model.decoder
    output, state = decoder.lstm(decoder.embedding(tokens[:, None]), None if memory is None else memory[1:].chunk(2))
    return torch.cat([decoder.decoder_projector(output[:, 0])[None], *state])

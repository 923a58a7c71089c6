"""The recognisers on transformers' own layers: for GPUs, for processors without kernels, and as the reference."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

from engines.compute import Pass
from engines.speech.mel import LogMel
from engines.speech.recogniser import PASS_SECONDS, Emission, Speller, collapse
from engines.speech.types import Word

STEPS_PER_SYNC = 8


class TorchRecogniser(ABC):
    path = "torch"

    def __init__(self, model: Any, speller: Speller, batched: bool | None = None) -> None:
        """A CPU takes clips one by one, since a batch would change torch's rounding and gain nothing."""
        self._model, self._speller = model, speller
        self._batched = model.device.type != "cpu" if batched is None else batched
        self.pass_seconds = PASS_SECONDS[model.device.type]

    def transcribe(self, clips: list[np.ndarray]) -> Pass[list[list[Word]]]:
        batches: dict[int, list[int]] = {}
        for index, clip in enumerate(clips):  # lengths within a factor of two, so that little is padding
            batches.setdefault(len(clip).bit_length() if self._batched else index, []).append(index)
        words: list[list[Word]] = [[] for _ in clips]
        for batch in batches.values():
            results = yield from self._recognise([clips[index] for index in batch])
            for index, emissions in zip(batch, results, strict=True):
                words[index] = self._speller.words(emissions, len(clips[index]))
        return words

    @abstractmethod
    def _recognise(self, clips: list[np.ndarray]) -> Pass[list[list[Emission]]]: ...

    def _collapse(self, logits: torch.Tensor, real: torch.Tensor) -> list[list[Emission]]:
        blank = self._model.config.pad_token_id
        logprobs, tokens = logits.float().log_softmax(-1).max(-1)
        rows = zip(tokens.masked_fill(~real, blank).cpu().numpy(), logprobs.cpu().numpy(), strict=True)
        return [collapse(own_tokens, own_logprobs, blank) for own_tokens, own_logprobs in rows]


class Wav2Vec2(TorchRecogniser):
    def __init__(self, model: Any, speller: Speller, normalise: bool = True, batched: bool | None = None) -> None:
        super().__init__(model, speller, batched)
        self._normalise = normalise
        parametrize.remove_parametrizations(model.wav2vec2.encoder.pos_conv_embed.conv, "weight")

    def _recognise(self, clips: list[np.ndarray]) -> Pass[list[list[Emission]]]:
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
        return self._collapse(self._model.lm_head(body.encoder.layer_norm(hidden) if stable else hidden), real)


class Parakeet(TorchRecogniser):
    def __init__(self, model: Any, speller: Speller, batched: bool | None = None) -> None:
        super().__init__(model, speller, batched)
        self._mel = LogMel(model.config.encoder_config.num_mel_bins, model.device)

    def _recognise(self, clips: list[np.ndarray]) -> Pass[list[list[Emission]]]:
        encoder = self._model.encoder
        features, real = self._mel(clips)
        hidden = encoder.subsampling(features.to(self._model.dtype), real) * encoder.input_scale
        positions = encoder.encode_positions(hidden)
        real = real[:, :: encoder.config.subsampling_factor]
        for layer in encoder.layers:
            hidden = layer(hidden, (real[:, None] & real[..., None])[:, None], positions)
            yield
        if self._model.config.model_type == "parakeet_ctc":
            return self._collapse(self._model.ctc_head(hidden), real)
        return self._transduce(self._model.encoder_projector(hidden), real.sum(1))

    def _transduce(self, encoded: torch.Tensor, lengths: torch.Tensor) -> list[list[Emission]]:
        """Greedy decoding of all clips in step. The host looks only now and then whether they have ended."""
        config, decoder, device = self._model.config, self._model.decoder, encoded.device
        rows, durations = torch.arange(len(encoded), device=device), torch.tensor(config.durations, device=device)
        frames, stalled = torch.zeros_like(rows), torch.zeros_like(rows)

        def predict(tokens: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
            output, state = decoder.lstm(decoder.embedding(tokens[:, None]), state)
            return decoder.decoder_projector(output[:, 0]), state

        predicted, state = predict(torch.full_like(rows, config.blank_token_id), None)
        history: list[torch.Tensor] = []
        while len(history) % STEPS_PER_SYNC or bool((frames < lengths).any()):
            logits = self._model.joint(predicted, encoded[rows, frames.clamp(max=encoded.shape[1] - 1)]).float()
            logprobs, tokens = logits[:, : config.vocab_size].log_softmax(-1).max(-1)
            skips = durations[logits[:, config.vocab_size :].argmax(-1)]
            spoke = (tokens != config.blank_token_id) & (frames < lengths)
            history.append(torch.stack([spoke.float(), tokens.float(), frames.float(), skips.float(), logprobs], -1))

            moved, moved_state = predict(tokens, state)
            predicted = torch.where(spoke[:, None], moved, predicted)
            state = tuple(torch.where(spoke[:, None], new, old) for new, old in zip(moved_state, state, strict=True))
            skips = skips.maximum((~spoke | (stalled + 1 >= config.max_symbols_per_step)).long())
            stalled = torch.where(skips == 0, stalled + 1, 0)
            frames = frames + skips
        return [
            [
                Emission(int(token), int(frame), int(skip), logprob)
                for spoke, token, frame, skip, logprob in steps
                if spoke
            ]
            for steps in torch.stack(history, 1).tolist()
        ]

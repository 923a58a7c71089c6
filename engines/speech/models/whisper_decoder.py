"""Whisper's text decoder, a token at a time, and the tokens' times that its attention gives away."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

SMOOTHING = 7  # frames


class Decoding:
    """Of one clip: the keys and values of its audio and of its tokens so far, for each layer."""

    def __init__(self, audio_cache: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self.audio_cache = audio_cache
        self.restart()

    def restart(self) -> None:
        """Forget the tokens."""
        self.text_cache = [(keys[:, :0], values[:, :0]) for keys, values in self.audio_cache]
        self.position = 0
        self.alignment_scores: list[torch.Tensor] = []  # for each step, [alignment head, frame]


class Step(NamedTuple):
    decoding: Decoding
    tokens: list[int]  # only the first step may have several
    frames: slice = slice(None)  # that they attend to


class WhisperTextDecoder:
    """Clips share the products with the weights, and each has its own attention, so none is padded."""

    def __init__(self, model: Any, alignment_heads: list[list[int]]) -> None:
        """`alignment_heads` are the [layer, head] pairs whose attention follows the speech."""
        self._model = model
        self._body = model.model.decoder
        self._head_count = model.config.decoder_attention_heads
        self._alignment_heads = alignment_heads

    def begin(self, encoded: torch.Tensor) -> Decoding:
        audio_cache = []
        for layer in self._body.layers:
            keys = self._split_heads(layer.encoder_attn.k_proj(encoded))
            values = self._split_heads(layer.encoder_attn.v_proj(encoded))
            audio_cache.append((keys, values))
        return Decoding(audio_cache)

    def step(self, steps: list[Step]) -> np.ndarray:
        """The logits of each one's next token."""
        tokens = [token for step in steps for token in step.tokens]
        positions = [step.decoding.position + index for step in steps for index in range(len(step.tokens))]
        counts = [len(step.tokens) for step in steps]
        x = self._body.embed_tokens.weight[tokens] + self._body.embed_positions.weight[positions]
        scores = []  # by layer and by step
        for number, layer in enumerate(self._body.layers):
            x = x + self._attend_to_text(number, layer.self_attn, layer.self_attn_layer_norm(x), steps)
            attended, layer_scores = self._attend_to_audio(
                number, layer.encoder_attn, layer.encoder_attn_layer_norm(x), steps
            )
            scores.append(layer_scores)
            x = x + attended
            inner = layer.fc1(layer.final_layer_norm(x)).split(counts)  # or gelu's rounding would depend on the batch
            x = x + layer.fc2(torch.cat([F.gelu(part) for part in inner]))
        for index, (decoding, own_tokens, _) in enumerate(steps):
            decoding.position += len(own_tokens)
            aligned = [scores[layer][index][head] for layer, head in self._alignment_heads]
            decoding.alignment_scores.append(torch.stack(aligned))
        last = x[(np.cumsum(counts) - 1).tolist()]
        return self._model.proj_out(self._body.layer_norm(last)).float().cpu().numpy()

    def _attend_to_text(self, layer: int, attention: Any, x: torch.Tensor, steps: list[Step]) -> torch.Tensor:
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        by_step = zip(steps, *(self._by_step(project(x), steps) for project in projections), strict=True)
        outputs = []
        for (decoding, _, _), queries, new_keys, new_values in by_step:
            keys, values = decoding.text_cache[layer]
            keys = torch.cat([keys, new_keys], 1)
            values = torch.cat([values, new_values], 1)
            decoding.text_cache[layer] = keys, values
            mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=decoding.position == 0)
            outputs.append(_join_heads(mixed))
        return attention.out_proj(torch.cat(outputs))

    def _attend_to_audio(
        self, layer: int, attention: Any, x: torch.Tensor, steps: list[Step]
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The output, and the scores of each step's last token as [head, frame]."""
        outputs = []
        last_scores = []
        for (decoding, _, frames), queries in zip(steps, self._by_step(attention.q_proj(x), steps), strict=True):
            keys, values = decoding.audio_cache[layer]
            scores = queries * attention.scaling @ keys[:, frames].mT
            outputs.append(_join_heads(scores.softmax(-1) @ values[:, frames]))
            last_scores.append(scores[:, -1])
        return attention.out_proj(torch.cat(outputs)), last_scores

    def _by_step(self, x: torch.Tensor, steps: list[Step]) -> list[torch.Tensor]:
        return [self._split_heads(rows) for rows in x.split([len(step.tokens) for step in steps])]

    def _split_heads(self, x: torch.Tensor) -> torch.Tensor:
        """From [position, width] to [head, position, head size]."""
        return x.unflatten(1, (self._head_count, -1)).transpose(0, 1).contiguous()


def _join_heads(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(0, 1).flatten(1)


def align(scores: torch.Tensor) -> list[int]:
    """The frame at which each token starts: dynamic time warping over attention scores of [head, token, frame]."""
    weights = scores.float().softmax(-1)
    weights = (weights - weights.mean(1, keepdim=True)) / (weights.std(1, keepdim=True, correction=0) + 1e-9)
    padded = F.pad(weights, (SMOOTHING // 2, SMOOTHING // 2), "replicate")
    smooth = padded.unfold(-1, SMOOTHING, 1).median(-1).values
    running_costs = np.cumsum(-smooth.mean(0).double().cpu().numpy(), 1)  # [token, frame]

    # A token's row is entered from above, or from above and to the left, and then followed to the right.
    cost = running_costs[0]
    entries = []
    for row in running_costs[1:]:
        diagonal = np.append(np.inf, cost[:-1])
        entry_cost = np.minimum(cost, diagonal) - np.append(0, row[:-1])
        from_left = diagonal <= cost
        entries.append((entry_cost, from_left))
        cost = row + np.minimum.accumulate(entry_cost)

    # Trace the cheapest path back from the last frame.
    starts = []
    frame = len(cost) - 1
    for entry_cost, from_left in reversed(entries):
        frame = int(entry_cost[: frame + 1].argmin())
        starts.append(frame)
        frame -= int(from_left[frame])
    return [0, *reversed(starts)]

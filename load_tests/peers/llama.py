"""llama.cpp's bare engine, on the same weights. pip compiles it for this processor."""

import contextlib
import ctypes
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import llama_cpp as cpp
import numpy as np
from safetensors.torch import load_file

from parley.engines.text.sampling import log_softmax

KINDS = "F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M"

Row = tuple[int, int, int, bool]  # token, position, client, and whether it wants logits

_SILENCE = cpp.llama_log_callback(lambda level, text, data: None)


class Llama:
    def __init__(self, checkpoint: Path, work: Path, kind: str, threads: int) -> None:
        """Converted files are kept in `work`, which is for this checkpoint alone."""
        cpp.llama_log_set(_SILENCE, ctypes.c_void_p())
        cpp.llama_backend_init()
        path = work / f"{kind}.gguf"
        if not path.exists():
            _convert(checkpoint, work)
        self._model = cpp.llama_model_load_from_file(bytes(path), cpp.llama_model_default_params())
        self._vocabulary = cpp.llama_vocab_n_tokens(cpp.llama_model_get_vocab(self._model))
        self._threads = threads

    def seconds(self, clients: int, prompt_tokens: int, new_tokens: int, flash_attention: bool) -> float:
        """Greedy, with all clients in one batch, and the prompts' time included."""
        prompts = np.random.default_rng(0).integers(300, 20000, (clients, prompt_tokens))
        rows = [(int(token), at, own, at == prompt_tokens - 1) for (own, at), token in np.ndenumerate(prompts)]
        with self._stepping(clients, prompt_tokens + new_tokens, flash_attention) as step:
            began = time.perf_counter()
            for position in range(prompt_tokens, prompt_tokens + new_tokens):
                tokens = step(rows).argmax(1).tolist()
                rows = [(token, position, client, True) for client, token in enumerate(tokens)]
            return time.perf_counter() - began

    def logprobs(self, tokens: list[int]) -> list[float]:
        """Of each token but the first."""
        with self._stepping(1, len(tokens), flash_attention=False) as step:
            logits = step([(token, position, 0, True) for position, token in enumerate(tokens)])
            return [float(log_softmax(row)[token]) for row, token in zip(logits, tokens[1:], strict=False)]

    def close(self) -> None:
        cpp.llama_model_free(self._model)

    @contextlib.contextmanager
    def _stepping(
        self, clients: int, tokens: int, flash_attention: bool
    ) -> Iterator[Callable[[list[Row]], np.ndarray]]:
        """A function from rows to the logits that they want, over a new cache with `tokens` for each client."""
        options = cpp.llama_context_default_params()
        options.n_ctx = clients * -(-tokens // 256) * 256
        options.n_batch = options.n_ctx
        options.n_seq_max = clients
        options.flash_attn_type = int(flash_attention)
        options.n_threads = options.n_threads_batch = self._threads
        context = cpp.llama_init_from_model(self._model, options)
        batch = cpp.llama_batch_init(options.n_ctx, 0, 1)

        def step(rows: list[Row]) -> np.ndarray:
            batch.n_tokens = len(rows)
            for i, row in enumerate(rows):
                batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = row
                batch.n_seq_id[i] = 1
            if cpp.llama_decode(context, batch):
                raise RuntimeError("llama.cpp failed a step")
            wanted = sum(wants_logits for *_, wants_logits in rows)
            return np.ctypeslib.as_array(cpp.llama_get_logits(context), (wanted, self._vocabulary))

        try:
            yield step
        finally:
            cpp.llama_batch_free(batch)
            cpp.llama_free(context)


def _convert(checkpoint: Path, work: Path) -> None:
    """To every kind at once, since they are all made from one large file."""
    work.mkdir(parents=True, exist_ok=True)
    plain = work / "F32.gguf"
    new = work / "new.gguf"
    _write_float32(checkpoint, plain)
    for kind in KINDS:
        options = cpp.llama_model_quantize_default_params()
        options.ftype = getattr(cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if cpp.llama_model_quantize(bytes(plain), bytes(new), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not convert the model to {kind}")
        new.rename(work / f"{kind}.gguf")
    plain.unlink()


def _write_float32(checkpoint: Path, path: Path) -> None:
    """For a Llama with a byte-level tokenizer."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    layers = config["num_hidden_layers"]
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(layers)
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_file_type(gguf.LlamaFileType.ALL_F32)

    pieces = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(pieces)
    out.add_token_types([gguf.TokenType.CONTROL if piece in special else gguf.TokenType.NORMAL for piece in pieces])
    out.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        weight = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:
            rotated = heads if "q_proj" in name else kv_heads
            # GGUF interleaves the two rotary halves of each head.
            weight = weight.reshape(rotated, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.copy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()

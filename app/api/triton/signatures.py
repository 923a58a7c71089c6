"""The tensors that each model takes and gives, as its metadata and its configuration state them."""

from typing import Any, NamedTuple

from parley.app.settings import TOKENS_MODEL, Settings, SpeechModel, TextModel

MAX_ROWS = 64


class TensorSpec(NamedTuple):
    datatype: str
    dims: tuple[int, ...] = (1,)  # without the batch axis


def _specs(datatype: str, names: str, *dims: int) -> dict[str, TensorSpec]:
    """The same specification for each of the names, which have spaces between them."""
    return dict.fromkeys(names.split(), TensorSpec(datatype, dims or (1,)))


class Signature(NamedTuple):
    required: dict[str, TensorSpec]
    optional: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


_OPTIONS = (
    _specs("INT32", "beam_width num_return_sequences min_length min_tokens end_id pad_id")
    | _specs("FP32", "temperature min_p repetition_penalty presence_penalty frequency_penalty")
    | _specs("FP32", "beam_search_diversity_rate")
    | _specs("UINT64", "random_seed seed")
    | _specs("BOOL", "early_stopping distinct ignore_eos exclude_input_in_output return_log_probs")
    | _specs("BOOL", "return_perf_metrics return_kv_cache_reuse_stats return_num_input_tokens return_num_output_tokens")
    | _specs("BOOL", "return_context_logits return_generation_logits return_finish_reason return_cumulative_logprob")
    | _specs("BYTES", "guided_decoding_guide_type guided_decoding_guide cache_salt sampling_parameters")
)
CACHE_COUNTS = "kv_cache_alloc_new_blocks", "kv_cache_reused_blocks", "kv_cache_alloc_total_blocks"
TIMES = "arrival_time_ns", "first_scheduled_time_ns", "first_token_time_ns", "last_token_time_ns"
_REPORTS = (
    _specs("BYTES", "finish_reason", -1)
    | _specs("FP32", "cum_log_probs cumulative_logprob", -1)
    | _specs("FP32", "output_log_probs", -1, -1)
    | _specs("INT32", "batch_index sequence_index num_input_tokens num_output_tokens", -1)
    | _specs("INT32", " ".join(CACHE_COUNTS), -1)
    | _specs("INT64", " ".join(TIMES), -1)
)

TEXT = Signature(
    required=_specs("BYTES", "text_input") | _specs("INT32", "max_tokens"),
    optional=_specs("BOOL", "stream skip_special_tokens")
    | _specs("INT32", "top_k")
    | _specs("FP32", "top_p length_penalty")
    | _specs("BYTES", "stop_words bad_words embedding_bias_words", -1)
    | _specs("FP32", "embedding_bias_weights", -1)
    | _OPTIONS,
    outputs=_specs("BYTES", "text_output", -1) | _REPORTS,
)
TOKENS = Signature(
    required=_specs("INT32", "input_ids", -1) | _specs("INT32", "request_output_len"),
    optional=_specs("BOOL", "streaming")
    | _specs("INT32", "input_lengths runtime_top_k")
    | _specs("FP32", "runtime_top_p len_penalty")
    | _specs("INT32", "stop_words_list bad_words_list", 2, -1)
    | _specs("FP32", "embedding_bias", -1)
    | _OPTIONS,
    outputs=_specs("INT32", "output_ids", -1, -1) | _specs("INT32", "sequence_length", -1) | _REPORTS,
)
VLLM = Signature(_specs("BYTES", "text_input"), _specs("INT32", "max_tokens") | TEXT.optional, TEXT.outputs)
WHISPER = Signature(
    required=_specs("FP32", "WAV", -1),
    optional=_specs("BYTES", "TEXT_PREFIX") | _specs("INT32", "WAV_LENS"),
    outputs=_specs("BYTES", "TRANSCRIPTS"),
)
KALDI_OUTPUTS = _specs("BYTES", "RAW_LATTICE TEXT CTM")


def _signature(settings: Settings, asked: str) -> Signature:
    model = settings.model(settings.find(asked))
    if isinstance(model, SpeechModel) and model.triton_backend == "whisper":
        return WHISPER
    if isinstance(model, SpeechModel):
        inputs = _specs("FP32", "WAV_DATA", model.chunk_samples) | _specs("INT32", "WAV_DATA_DIM")
        return Signature(inputs, {}, KALDI_OUTPUTS)
    if not isinstance(model, TextModel):  # Triton has no protocol for it
        return Signature({}, {}, {})
    if asked == TOKENS_MODEL:
        return TOKENS
    return VLLM if model.triton_backend == "vllm" else TEXT


def metadata(settings: Settings, asked: str) -> dict[str, Any]:
    def described(specs: dict[str, TensorSpec]) -> list[dict[str, Any]]:
        return [{"name": name, "datatype": spec.datatype, "shape": [-1, *spec.dims]} for name, spec in specs.items()]

    required, optional, outputs = _signature(settings, asked)
    tensors = {"inputs": described(required | optional), "outputs": described(outputs)}
    return {"name": asked, "versions": ["1"], "platform": "parley"} | tensors


def config(settings: Settings, asked: str) -> dict[str, Any]:
    def described(specs: dict[str, TensorSpec], **more: bool) -> list[dict[str, Any]]:
        return [
            {"name": name, "data_type": "TYPE_" + spec.datatype.replace("BYTES", "STRING"), "dims": list(spec.dims)}
            | more
            for name, spec in specs.items()
        ]

    required, optional, outputs = _signature(settings, asked)
    described_model = {
        "name": asked,
        "platform": "parley",
        "backend": "parley",
        "max_batch_size": MAX_ROWS,
        "input": described(required, optional=False) + described(optional, optional=True),
        "output": described(outputs),
        "model_transaction_policy": {"decoupled": True},
    }
    model = settings.model(settings.find(asked))
    if isinstance(model, SpeechModel) and model.triton_backend == "kaldi":
        described_model["sequence_batching"] = {
            "max_sequence_idle_microseconds": round(settings.idle_seconds(model) * 1e6),
            "oldest": {"max_candidate_sequences": settings.limits.sequences},
        }
    return described_model

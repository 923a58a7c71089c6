"""The repositories and the clients of Triton's vLLM backend, and of TensorRT-LLM's Whisper."""

import json

import numpy as np
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from parley.app.api.triton.repository import read_repository
from parley.app.api.triton.trtllm import fields
from parley.app.settings import TextModel
from parley.engines.types import ParleyError, SetupError
from tests.app.api.triton.support import Stream
from tests.support.models import CLIPS, SMOL

FRANCE = "The capital of France is"
ARGUMENTS = {"model": SMOL, "max_model_len": 8192, "gpu_memory_utilization": 0.5, "disable_log_requests": True}


def repository(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return read_repository(folder)


def tensors(**arrays):
    return [
        grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


@pytest.fixture
def imported(server, tmp_path):
    """An ingress with the imported settings, on the models that are loaded."""
    inputs = 'input [{name: "%s"}, {name: "%s"}]'
    files = {
        "vllm_model/config.pbtxt": 'backend: "vllm"\ninstance_group [{count: 1, kind: KIND_MODEL}]',
        "vllm_model/2/model.json": "{}",
        "vllm_model/10/model.json": json.dumps(ARGUMENTS),
        "whisper_bls/config.pbtxt": 'backend: "python" ' + inputs % ("TEXT_PREFIX", "WAV"),
        "tensorrt_llm/config.pbtxt": inputs % ("input_ids", "request_output_len"),
    }
    found = repository(tmp_path, files)
    assert list(found.models) == ["vllm_model", "whisper_bls"] and list(found.unloadable) == ["whisper_bls"]
    llm, asr = found.models.values()
    assert (llm["source"], llm["context_length"], llm["vllm"]) == (SMOL, 8192, {"gpu_memory_utilization": 0.5})
    assert any("disable_log_requests" in line for line in found.left_out)
    models = {"llm": llm | {"aliases": ["vllm_model"]}, "asr": asr | {"source": "any", "aliases": ["whisper_bls"]}}
    with server.ingress(models=models) as url:
        yield url


def test_the_vllm_backends_clients(server, imported):
    sampling = {"temperature": "0.01", "top_p": "0.95", "stop": "."}
    texts = []
    for stream, in_tensor in ((False, True), (False, False), (True, True)):
        inputs = {"text_input": np.array([FRANCE.encode()], object), "stream": np.array([stream])}
        inputs |= {"sampling_parameters": np.array([json.dumps(sampling).encode()], object)} if in_tensor else {}
        with Stream(server.grpc_of[imported]) as call:
            call.send({"model_name": "vllm_model", "inputs": tensors(**inputs), "parameters": sampling})
            texts.append(b"".join(each.as_numpy("text_output")[0] for each in call.finish()).decode())
    assert texts == [f"{FRANCE} Paris", f"{FRANCE} Paris", " Paris"]

    parameters = {
        "stream": False,
        "temperature": 0,
        "return_num_output_tokens": True,
        "return_cumulative_logprob": True,
    }
    reply = server.http.post(
        f"{imported}/v2/models/vllm_model/generate", json={"text_input": FRANCE, "parameters": parameters}
    )
    assert reply.json()["num_output_tokens"] == 16 and reply.json()["cumulative_logprob"] < 0


def test_whispers_client(server, imported):
    clips = CLIPS["train"].floats, CLIPS["garden"].floats
    padded = np.stack([np.pad(clip, (0, 160000 - len(clip)), constant_values=0.5) for clip in clips])
    lengths = np.array([[len(clip)] for clip in clips], np.int32)
    with grpc.InferenceServerClient(server.grpc_of[imported]) as client:

        def transcribe(task, samples=padded):
            prefix = np.array([[f"<|startoftranscript|><|en|><|{task}|><|notimestamps|>".encode()]], object)
            inputs = tensors(WAV=samples, WAV_LENS=lengths, TEXT_PREFIX=prefix)
            return client.infer("whisper_bls", inputs, outputs=[grpc.InferRequestedOutput("TRANSCRIPTS")])

        train, garden = transcribe("transcribe").as_numpy("TRANSCRIPTS")
        assert b"TRAIN LEAVES" in train and b"ROSES" in garden
        assert client.get_model_metadata("whisper_bls").outputs[0].name == "TRANSCRIPTS"
        with pytest.raises(InferenceServerException, match=r"TEXT_PREFIX.*translate"):
            transcribe("translate")
        with pytest.raises(InferenceServerException, match="from -1 to 1"):
            transcribe("transcribe", padded * 32768)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a/config.pbtxt": 'backend: "onnxruntime"'}, "in a, the backend 'onnxruntime' is unsupported"),
        ({"a/config.pbtxt": 'backend: "vllm"'}, "no model.json"),
        ({"a/config.pbtxt": 'backend: "vllm"', "a/1/model.json": "[1,"}, "model.json is not a JSON object"),
    ],
)
def test_what_cannot_be_imported_is_named(tmp_path, files, cause):
    with pytest.raises(SetupError, match=cause):
        repository(tmp_path, files)


def test_sampling_parameters_bring_vllms_limit_and_its_best_of_to_any_model():
    model = TextModel(task="generate", source=SMOL)
    body = fields.read({"text_input": FRANCE, "sampling_parameters": '{"n": 2, "best_of": 2}'}, model)
    assert (body.n, body.max_tokens) == (2, 16)
    with pytest.raises(ParleyError, match="best_of"):
        fields.read({"text_input": FRANCE, "n": 2, "best_of": 3}, model)

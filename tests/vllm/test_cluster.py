"""Three nodes with declared GPUs: pools, tensor parallelism, and two ingresses."""

import httpx
import pytest
import torch
import transformers

from load_tests.cluster import eventually, served, small_config
from parley.bench.speech import END, open_stream, stream
from tests.support.local import assert_at_rest
from tests.support.models import CLIPS, VLLM_ON_CPU, WAV2VEC2

# The two nodes with one L4 each have two GPUs between them, and must not get the worker that needs two.
NODES = [
    {"num_gpus": gpus, "resources": {f"accelerator_type:{kind}": 1}}
    for gpus, kind in [(1, "L4"), (3, "H100"), (1, "L4")]
]


@pytest.fixture(scope="module")
def cluster(tiny_model):
    text = {"task": "generate", "source": str(tiny_model), "exclude_input_in_output": True}
    config = small_config(
        workers={"accelerator_type": "H100"},
        pools={"wide": {}, "speech": {"replicas": 2, "accelerator_type": "L4"}},
        ingress={"replicas": 2},
        models={
            "llm": text | {"pool": "wide", "tensor_parallel_size": 2, "vllm": VLLM_ON_CPU},
            "small": text,
            "asr": {"task": "transcribe", "source": WAV2VEC2, "pool": "speech"},
        },
    )
    with served(config | {"proxy_location": "HeadOnly"}, nodes=NODES) as server:
        eventually(lambda: len(server.status()["workers"]) == 4, seconds=300)
        yield server


@pytest.fixture(scope="module")
def ingresses(cluster):
    """The address of each, behind the proxy."""

    def addresses():
        listening = [
            each.laddr.port
            for process in cluster.processes("parley:Ingress")
            for each in process.net_connections()
            if each.status == "LISTEN"
        ]
        found = [f"http://127.0.0.1:{port}" for port in listening if 30000 <= port <= 31000]
        return len(found) == 2 and found

    return eventually(addresses)


def test_each_worker_has_its_own_devices_and_its_pools_models(cluster):
    workers = sorted(cluster.status()["workers"], key=lambda worker: worker["pool"])
    assert [(worker["pool"], worker["models"], len(worker["gpus"])) for worker in workers] == [
        ("default", {"small": "kernels"}, 1),
        ("speech", {"asr": "kernels-int8"}, 1),
        ("speech", {"asr": "kernels-int8"}, 1),
        ("wide", {"llm": "vllm"}, 2),
    ]
    assert len({(worker["node"], gpu) for worker in workers for gpu in worker["gpus"]}) == 5
    assert workers[0]["node"] == workers[3]["node"] and len({worker["node"] for worker in workers}) == 3
    ranks = cluster.processes("Worker_TP")
    assert len(ranks) == 2


def test_two_way_tensor_parallelism_equals_transformers_and_pools_route_by_model(cluster, tiny_model):
    model, prompt = transformers.AutoModelForCausalLM.from_pretrained(tiny_model), [5, 6, 7]
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, 3:]
    expected = transformers.AutoTokenizer.from_pretrained(tiny_model).decode(tokens, skip_special_tokens=True)
    for name in ("llm", "small"):
        body = {"model": name, "prompt": prompt, "max_tokens": 12, "temperature": 0}
        assert (
            httpx.post(f"{cluster.url}/v1/completions", json=body, timeout=120).json()["choices"][0]["text"] == expected
        )


async def test_a_sequence_works_from_either_ingress_and_its_id_is_held_on_both(cluster, ingresses):
    frames = [*CLIPS["train"].frames(), END]
    first, second = [await stream(url, frames, correlation_id="call") for url in ingresses]
    assert first.text and first.messages[-2:] == second.messages[-2:]
    async with open_stream(ingresses[0], correlation_id="call") as holder:
        await holder.recv()
        assert (await stream(ingresses[1], [END], correlation_id="call")).ending["code"] == "correlation_id_in_use"
        cluster.processes("Directory")[0].kill()
        assert (await stream(ingresses[1], [END], correlation_id="call")).ending["code"] == "correlation_id_in_use"
    assert (await stream(ingresses[1], [END], correlation_id="call")).text == ""
    assert_at_rest(cluster.url)

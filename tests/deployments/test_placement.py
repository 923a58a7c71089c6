"""What the example configurations and others ask of a cluster."""

import logging

import pytest
import torch

from parley.app.settings import Settings
from parley.deployments.config import config_file
from parley.deployments.placement import Placement, place
from parley.engines.runtime import devices
from parley.engines.types import SetupError
from tests.support.models import ROOT

MODELS = {"llm": {"task": "generate", "source": "a/b"}}


def node(gpus=0, kind=None, cores=16):
    return {"CPU": cores} | ({"GPU": gpus} if gpus else {}) | ({f"accelerator_type:{kind}": 1} if kind else {})


EXAMPLES = {
    "small": ([node()], {"default": 0}),
    "whisper": ([node()], {"default": 0}),
    "laptop": ([node(1)], {"default": 0}),
    "one-gpu": ([node(1)], {"default": 1}),
    "streaming-gpu": ([node(1)], {"default": 1}),
    "mistral-7b-beams": ([node(4, "A10G"), node(4, "A10G")], {"default": 1}),
    "mixtral-8x22b-and-speech": ([node(), node(8, "H100"), node(1, "L4"), node(1, "L4")], {"text": 8, "speech": 1}),
}


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_example_is_valid_and_fits_the_cluster_that_it_is_for(path):
    (application,) = config_file.applications(config_file.parse(path))
    nodes, gpus = EXAMPLES[path.stem]
    assert {pool: each.gpus for pool, each in place(Settings.read(application["args"]), nodes).items()} == gpus


def test_the_example_for_several_nodes_can_be_reached_from_them():
    """HAProxy on each node connects to the ingresses on the others, which listen on `http_options.host`."""
    config = config_file.parse(ROOT / "configs/mixtral-8x22b-and-speech.yaml")
    (application,) = config_file.applications(config)
    assert config["http_options"]["host"] == application["args"]["grpc"]["host"] == "0.0.0.0"


def test_the_same_settings_work_with_and_without_gpus():
    settings = Settings.read({"models": MODELS, "workers": {"replicas": 2}})
    assert place(settings, [node()]) == {"default": Placement(gpus=0, threads=8, cpus=0, surge=True)}
    assert place(settings, [node(1), node(1)]) == {"default": Placement(gpus=1, threads=16, cpus=0, surge=False)}


@pytest.mark.parametrize(
    ("workers", "nodes", "expected"),
    [
        ({}, [node()], Placement(0, threads=8, cpus=8, surge=True)),
        ({"replicas": 2}, [node(cores=2)], Placement(0, threads=1, cpus=1, surge=False)),
        ({"replicas": 3}, [node(cores=2)], Placement(0, threads=1, cpus=0.66, surge=False)),
        ({"replicas": 8}, [node(8, cores=96)], Placement(1, threads=6, cpus=6, surge=False)),
        ({"threads": 16}, [node(), node(cores=0)], Placement(0, threads=16, cpus=16, surge=False)),
        ({"threads": 32}, [node()], Placement(0, threads=32, cpus=16, surge=False)),
        ({"cpus": 4}, [node()], Placement(0, threads=4, cpus=4, surge=True)),
        ({"cpus": 0, "threads": 16}, [node()], Placement(0, threads=16, cpus=0, surge=True)),
    ],
)
def test_on_a_shared_cluster_a_worker_reserves_its_threads_as_far_as_all_still_fit(workers, nodes, expected):
    settings = Settings.read({"models": MODELS, "workers": workers})
    assert place(settings, nodes, shared=True) == {"default": expected}


@pytest.mark.parametrize(
    ("workers", "parallel", "nodes", "message"),
    [
        ({"device": "gpu"}, 1, [node()], "has room for 0. Its GPUs, by node: none."),
        ({"replicas": 3}, 1, [node(2)], "asks for 3 worker(s), each with 1 GPU(s) on one node"),
        ({}, 8, [node(4), node(4)], "has room for 0. Its GPUs, by node: 4, 4."),
        ({"accelerator_type": "H100"}, 1, [node(8, "A10G")], "by node: 8 A10G."),
    ],
)
def test_a_shortage_of_gpus_is_reported(workers, parallel, nodes, message, caplog):
    models = {"llm": MODELS["llm"] | {"tensor_parallel_size": parallel}}
    with pytest.raises(SetupError) as caught:
        place(Settings.read({"models": models, "workers": workers}), nodes)
    assert message in str(caught.value)
    with caplog.at_level(logging.WARNING, "parley"):
        waiting = place(Settings.read({"models": models, "workers": workers | {"wait_for_gpus": True}}), nodes)
    assert waiting["default"].gpus == parallel and message in caplog.text


def test_a_torch_or_driver_that_cannot_use_the_gpu(monkeypatch):
    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old\n(found version 11040).")

    monkeypatch.setattr(torch.version, "cuda", None)
    assert devices.choose("auto").type == "cpu"
    with pytest.raises(SetupError, match="built for the CPU alone"):
        devices.choose("gpu")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    with pytest.raises(SetupError, match=r"needs a driver for CUDA 13\.0.*found version 11040"):
        devices.choose("auto")

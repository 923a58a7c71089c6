"""The image, the RayService and the workflow agree with the code and with each other. Nothing here runs them."""

import json
import re
import shlex
import tomllib
from importlib.metadata import version

import pytest
import yaml
from ray._private import ray_constants
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from parley.deployments.config import config_file
from parley.deployments.graph import KEYS_VARIABLE, read_settings
from parley.engines.types import SetupError
from tests.support.models import ROOT
from tests.vllm.covered import covered

DOCKERFILE = (ROOT / "Dockerfile").read_text()
CLAIM, SERVICE = yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text())
SPEC, CLUSTER = SERVICE["spec"], SERVICE["spec"]["rayClusterConfig"]
GROUPS = {"head": CLUSTER["headGroupSpec"]} | {group["groupName"]: group for group in CLUSTER["workerGroupSpecs"]}
CONTAINERS = {name: group["template"]["spec"]["containers"][0] for name, group in GROUPS.items()}
CONFIG = yaml.safe_load(SPEC["serveConfigV2"])
(APPLICATION,) = CONFIG["applications"]


@pytest.fixture
def settings(monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "a-key-that-is-long-enough")
    return read_settings(APPLICATION["args"])


def test_the_embedded_configuration_is_valid_and_has_the_default_ones_proxy(tmp_path):
    (tmp_path / "config.yaml").write_text(SPEC["serveConfigV2"])
    assert config_file.applications(config_file.parse(tmp_path / "config.yaml")) == [APPLICATION]
    default = config_file.parse(ROOT / "serve_config.yaml")
    assert CONFIG["controller_options"] == default["controller_options"]
    assert APPLICATION["runtime_env"] == default["applications"][0]["runtime_env"]
    assert CLUSTER["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]


def test_it_does_not_start_without_the_secret_that_every_pod_gets(monkeypatch):
    monkeypatch.delenv(KEYS_VARIABLE, raising=False)
    with pytest.raises(SetupError, match="beyond loopback"):
        read_settings(APPLICATION["args"])
    manual = (ROOT / "docs/deploying.md").read_text()
    for container in CONTAINERS.values():
        (secret,) = (each["valueFrom"]["secretKeyRef"] for each in container["env"] if each["name"] == KEYS_VARIABLE)
        assert f"create secret generic {secret['name']} --from-literal={secret['key']}=" in manual


def test_the_service_reaches_only_the_pods_that_hold_an_ingress(settings):
    assert CONFIG["http_options"]["host"] == settings.grpc.host == "0.0.0.0"
    declared = {
        group: {port["name"]: port["containerPort"] for port in container.get("ports", ())}
        for group, container in CONTAINERS.items()
    }
    reached = {
        port["name"]: {
            group: ports[port["targetPort"]] for group, ports in declared.items() if port["targetPort"] in ports
        }
        for port in SPEC["serveService"]["spec"]["ports"]
    }
    assert reached == {
        "serve-http": {"ingress": CONFIG["http_options"]["port"]},
        "serve-grpc": {"ingress": settings.grpc.port},
    }
    assert declared["ingress"][CONTAINERS["ingress"]["readinessProbe"]["tcpSocket"]["port"]] == settings.grpc.port


def test_the_head_declares_every_port_of_the_service():
    """KubeRay drops any other, and takes the target from all but `serve`."""
    head = {port["name"]: port["containerPort"] for port in CONTAINERS["head"]["ports"]}
    serving = {name: port for name, port in head.items() if name == "serve" or name.startswith("serve-")}
    assert serving == {port["name"]: port["port"] for port in SPEC["serveService"]["spec"]["ports"]}
    assert CONFIG["http_options"]["port"] in serving.values() and "serve" not in serving


def test_rays_autoscaler_can_add_a_pod_for_another_replica():
    cluster = {"metadata": {"name": "parley", "namespace": "default"}, "spec": CLUSTER}
    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    assert CLUSTER["enableInTreeAutoscaling"]
    for deployment in APPLICATION["deployments"]:
        needed = deployment["ray_actor_options"]["resources"]
        (kind,) = (kind for kind in kinds.values() if needed.items() <= kind["resources"].items())
        assert kind["max_workers"] > kind["min_workers"]


def test_each_replica_has_a_pod_of_its_own_and_an_update_waits_for_no_other(settings):
    overrides = {each["name"]: each for each in APPLICATION["deployments"]}
    for name, replicas in {"Ingress": settings.ingress.replicas, "Worker": settings.workers.replicas}.items():
        group = GROUPS[name.lower()]
        (offered,) = shlex.split(group["rayStartParams"]["resources"])  # KubeRay puts it into a shell command
        assert json.loads(offered) == overrides[name]["ray_actor_options"]["resources"]
        assert group["replicas"] == replicas
    assert overrides["Ingress"]["max_surge_percent"] == 0 and settings.workers.surge is False
    assert settings.workers.threads == int(CONTAINERS["worker"]["resources"]["limits"]["cpu"])


def test_an_old_cluster_stays_as_long_as_a_draining_ingress(settings):
    assert SPEC["rayClusterDeletionDelaySeconds"] >= settings.ingress.drain_seconds


@pytest.mark.parametrize("group", ["worker", "ingress"])
def test_an_evicted_pod_may_drain_for_as_long_as_an_ingress(settings, group):
    """A worker's pod too, since its proxy may carry calls."""
    name = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
    (seconds,) = (int(each["value"]) for each in CONTAINERS[group]["env"] if each["name"] == name)
    grace = GROUPS[group]["template"]["spec"]["terminationGracePeriodSeconds"]
    assert hasattr(ray_constants, name) and settings.ingress.drain_seconds < seconds < grace


def test_caddy_forwards_to_the_default_ports():
    default = config_file.parse(ROOT / "serve_config.yaml")
    http, grpc = default["http_options"]["port"], read_settings(default["applications"][0]["args"]).grpc.port
    upstreams = re.findall(r"reverse_proxy (h2c://)?.*:127.0.0.1:(\d+)}", (ROOT / "deploy/Caddyfile").read_text())
    assert upstreams == [("", str(http)), ("h2c://", str(grpc))]


@pytest.mark.parametrize("group", ["worker", "ingress"])
def test_the_images_cache_is_on_the_volume(group):
    pod, (mount,) = GROUPS[group]["template"]["spec"], CONTAINERS[group]["volumeMounts"]
    assert f"XDG_CACHE_HOME={mount['mountPath']} " in DOCKERFILE
    assert pod["volumes"] == [
        {"name": mount["name"], "persistentVolumeClaim": {"claimName": CLAIM["metadata"]["name"]}}
    ]
    assert re.findall(r"^USER (\d+)", DOCKERFILE, re.MULTILINE) == [str(pod["securityContext"]["runAsUser"])] * 2


def test_the_image_has_the_default_ports_and_the_tested_torch():
    default = config_file.parse(ROOT / "serve_config.yaml")
    http, grpc = default["http_options"]["port"], read_settings(default["applications"][0]["args"]).grpc.port
    assert f"EXPOSE {http} {grpc}\n" in DOCKERFILE and f":{http}/v2/health/ready" in DOCKERFILE
    tested = re.findall(r"torch=([\d.]+)", (ROOT / "scripts/setup").read_text())
    assert set(re.findall(r"torch==([\d.]+)", DOCKERFILE)) == set(tested)


def test_the_build_context_holds_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", project["project"]["readme"], *wheel["packages"], *wheel["force-include"]}
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert {path.split("/")[0] for path in needed} <= set(allowed)


def test_the_workflow_runs_the_projects_own_checks():
    (job,) = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())["jobs"].values()
    assert job["steps"][-1] == {"run": ".ci/run"} and (ROOT / ".ci/run").stat().st_mode & 0o111


def test_a_change_to_anything_that_vllms_path_imports_runs_its_tests_again():
    files = set(covered())
    through_others = {"engines/text/sampling.py", "engines/text/vocabulary.py", "engines/runtime/model_files.py"}
    inside_functions = {"engines/host.py", "engines/text/grammar.py", "deployments/link/server.py"}
    assert through_others | inside_functions | {"deployments/worker.py", "tests/support/driver.py"} <= files
    assert not any(name.startswith(("app/api/openai/", "docs/")) for name in files)

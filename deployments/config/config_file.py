"""Reads a configuration file, and checks all of it that can be checked before Ray starts.

The file is one of Serve's, such as `serve_config.yaml`, or a short one that holds only what goes under `args`.
"""

import os
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from ray.runtime_env import RuntimeEnv
from ray.serve import schema

from parley.app.api.triton.kaldi.symbols import read_words
from parley.app.options.validation import NEAR_MISS, did_you_mean, explain, shown
from parley.app.settings import Settings
from parley.deployments import variables
from parley.deployments.config import serve_options
from parley.deployments.config.applications import check_application, ours, worker_name
from parley.deployments.config.serve_options import IMPORT_PATH
from parley.deployments.graph import read_settings
from parley.engines.types import SetupError

# The keys below which Serve's schema has keys of its own. It passes over those that it does not know.
_SECTIONS: dict[str, type[BaseModel]] = {
    "http_options": schema.HTTPOptionsSchema,
    "grpc_options": schema.gRPCOptionsSchema,
    "logging_config": schema.LoggingConfig,
    "applications": schema.ServeApplicationSchema,
    "deployments": schema.DeploymentSchema,
    "ray_actor_options": schema.RayActorOptionsSchema,
}


class _Loader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win, which would drop a model or a setting in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise SetupError(f"line {key.start_mark.line + 1}: the key {shown(key.value)} stands twice.")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


@dataclass(frozen=True)
class Overrides:
    """From the command line."""

    llm: str | None = None
    asr: str | None = None
    host: str | None = None
    port: int | None = None
    only: list[str] | None = None

    def apply(self, config: dict[str, Any]) -> None:
        """To a configuration whose shape has been checked."""
        application = applications(config)[0]
        args = application["args"]
        if self.llm is not None:
            _replace_source(args["models"], "llm", "generate", self.llm)
        if self.asr is not None:
            _replace_source(args["models"], "asr", "transcribe", self.asr)
        if self.only:
            _keep_only(application, self.only)
            kept_sources = [model["source"] for model in args["models"].values()]
            for option, source in (("--llm", self.llm), ("--asr", self.asr)):
                if source is not None and source not in kept_sources:
                    raise SetupError(f"{option}: it replaces a model that --only leaves out.")
        if self.host is not None:
            config.setdefault("http_options", {})["host"] = self.host
            args["grpc"] = (args.get("grpc") or {}) | {"host": self.host}
        if self.port is not None:
            config.setdefault("http_options", {})["port"] = self.port
            args["grpc"] = {"port": self.port + 1} | (args.get("grpc") or {})


def _keep_only(application: dict[str, Any], names: list[str]) -> None:
    """Also drops whatever else in the file is only for the other models."""
    args = application["args"]
    for name in names:
        if name not in args["models"]:
            raise SetupError(f"--only: there is no model {shown(name)}.{did_you_mean(name, args['models'])}")
    pools_before = Settings.read(args).used_pools
    args["models"] = {name: model for name, model in args["models"].items() if name in names}
    used_pools = {model.get("pool") for model in args["models"].values()}
    args["pools"] = {name: pool for name, pool in (args.get("pools") or {}).items() if name in used_pools}
    kept = Settings.read({"models": args["models"], "pools": args["pools"]})
    args["realtime"] = {task: name for task, name in (args.get("realtime") or {}).items() if name in kept.names()}
    if args.get("api_keys"):
        args["api_keys"] = _keys_for(kept.names(), args["api_keys"])
    if application.get("deployments"):
        dropped = {worker_name(pool) for pool in pools_before if pool not in kept.used_pools}
        application["deployments"] = [each for each in application["deployments"] if each["name"] not in dropped]


def _keys_for(models: Container[str], keys: list[Any]) -> list[Any]:
    """Those that may use any of these models, each limited to them."""
    kept = []
    for key in keys:
        if not (isinstance(key, dict) and key.get("models")):
            kept.append(key)
        elif allowed := [name for name in key["models"] if name in models]:
            kept.append(key | {"models": allowed})
    if not kept:  # and with no keys the server would answer anyone
        raise SetupError("--only: none of the file's `api_keys` may use what is left.")
    return kept


def _replace_source(models: dict[str, Any], usual_name: str, task: str, source: str) -> None:
    """Of the model with the usual name, or else the task's first. If the task has none, one is added."""
    names = [name for name, model in models.items() if model["task"] == task]
    name = names[0] if names and usual_name not in names else usual_name
    model = models.setdefault(name, {"task": task})
    model["source"] = source
    model["revision"] = None  # it was the old source's


def parse(path: Path) -> dict[str, Any]:
    """Returns the file in Serve's form, with Serve's own options checked."""
    try:
        with path.open("rb") as file:
            config = yaml.load(file, _Loader)
    except OSError as error:
        raise SetupError(f"cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # the last for a date such as 2025-13-01
        raise SetupError(f"not valid YAML: {' '.join(str(error).split())}") from None

    if _is_short(config):
        config = _expand(config)
    _check_serve_options(config)
    return config


def _is_short(config: Any) -> bool:
    return isinstance(config, dict) and config.keys().isdisjoint(schema.ServeDeploySchema.model_fields)


def _expand(args: dict[str, Any]) -> dict[str, Any]:
    return {
        "http_options": {"host": "127.0.0.1", "port": 8000},
        "applications": [{"name": "parley", "import_path": IMPORT_PATH, "args": args}],
    }


def read(path: Path, overrides: Overrides | None = None) -> dict[str, Any]:
    """With Parley's settings and models checked too, and the models' folders made absolute."""
    config = parse(path)
    listed = applications(config)
    if not listed:
        raise SetupError(f"no application has `import_path: {IMPORT_PATH}`.")
    if overrides:
        Settings.read(listed[0].get("args"))
        overrides.apply(config)
    host, port = http_address(config)
    for index, application in enumerate(listed):
        settings = read_settings(application.get("args"))
        check_application(application, settings, listed[:index])
        settings.check_exposure("http_options", host)
        ports = [each for each in (port, settings.grpc.port, settings.metrics.port) if each]
        if len(set(ports)) < len(ports):
            raise SetupError(f"http_options.port, grpc.port and metrics.port must differ, and they are {ports}.")
        for spec in settings.specs():
            spec.check_source()
            _resolve_paths(application["args"]["models"][spec.name], spec.source)
    return config


def http_address(config: dict[str, Any]) -> tuple[str, int]:
    options = config.get("http_options", {})
    return options.get("host", "0.0.0.0"), options.get("port", 8000)


def _resolve_paths(model: dict[str, Any], source: str) -> None:
    """Ray's processes may have another current folder."""
    model["source"] = _absolute(source)
    if model.get("words"):
        read_words(model["words"])
        model["words"] = str(Path(model["words"]).expanduser().resolve())
    if model.get("adapters"):
        model["adapters"] = {name: _absolute(adapter) for name, adapter in model["adapters"].items()}
    if draft := (model.get("speculation") or {}).get("draft"):
        model["speculation"]["draft"] = _absolute(draft)


def _absolute(source: str) -> str:
    folder = Path(source).expanduser()
    return str(folder.resolve()) if folder.is_dir() else source


def applications(config: dict[str, Any]) -> list[dict[str, Any]]:
    return ours(config["applications"])


def env_vars(owner: dict[str, Any] | None) -> dict[str, str]:
    """`owner` is an application, or `controller_options`."""
    runtime_env = (owner or {}).get("runtime_env") or {}
    return runtime_env.get("env_vars") or {}


def asks_for_haproxy(config: dict[str, Any]) -> bool:
    """By name, or by our hook, which switches it on unless it is told otherwise."""
    given = os.environ | env_vars(config.get("controller_options"))
    if variables.HAPROXY in given:
        return given[variables.HAPROXY] == "1"
    return variables.HOOK in given and variables.haproxy_can_run()


def _check_serve_options(config: Any) -> None:
    if isinstance(config, dict) and "models" in config:
        raise SetupError(
            "`models` cannot stand beside Serve's own options. Put it under an application's `args`, "
            "or keep only what belongs there and give the address with --host and --port."
        )
    _check_section(config, schema.ServeDeploySchema, "")
    try:
        schema.ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        raise SetupError(explain(error)) from None
    _host, port = http_address(config)
    if port not in range(1, 65536):
        raise SetupError(f"http_options.port: should be a whole number from 1 to 65535, not {shown(port)}.")
    serve_options.check_http_options(config.get("http_options", {}), asks_for_haproxy(config))
    if config.get("grpc_options") and applications(config) == config["applications"]:
        raise SetupError(serve_options.USELESS_GRPC_OPTIONS)


def _check_section(section: Any, model: type[BaseModel], where: str) -> None:
    if not isinstance(section, dict):
        raise SetupError(f"{where}should be a mapping of keys to values, not {shown(section)}.")
    for key, value in section.items():
        if key not in model.model_fields:
            raise SetupError(f"{where}unknown key {shown(key)}.{did_you_mean(key, model.model_fields)}")
        if key == "runtime_env":
            _check_runtime_env(value, where)
        elif key in _SECTIONS and value is not None:
            entries = value if isinstance(value, list) else [value]
            for each in entries:
                _check_section(each, _SECTIONS[key], f"{key}: ")
        elif key == "controller_options" and isinstance(value, dict):
            _check_runtime_env(value.get("runtime_env"), f"{key}: ")


def _check_runtime_env(environment: Any, where: str) -> None:
    """Serve's schema takes any mapping, and Ray refuses it later."""
    if not isinstance(environment, dict):
        return
    given = environment.get("env_vars")
    if isinstance(given, dict):
        for name, value in given.items():
            if not isinstance(value, str):  # it may be a secret, so it is not shown
                raise SetupError(f"{where}runtime_env.env_vars: put the value of {shown(name)} in quotes.")
    for key in environment:
        if key in RuntimeEnv.known_fields:
            continue
        if hint := did_you_mean(key, RuntimeEnv.known_fields, NEAR_MISS):  # any other may be a plugin's
            raise SetupError(f"{where}runtime_env: unknown key {shown(key)}.{hint}")
    try:
        RuntimeEnv(**environment)
    except (TypeError, ValueError) as error:
        raise SetupError(f"{where}runtime_env: {' '.join(str(error).split())}") from None

"""Reads a whole `serve_config.yaml`, and checks all of it that can be checked before Ray starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from ray.serve.schema import DeploymentSchema, HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from app.settings import Settings
from app.triton.symbols import read_words
from app.validation import did_you_mean, explain, shown
from deployments.graph import read_settings
from engines import sources
from engines.types import SetupError

IMPORT_PATH = "parley.serve:build"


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

    def apply(self, config: dict[str, Any]) -> None:
        """To a configuration whose shape has been checked."""
        args = applications(config)[0]["args"]
        for usual, task, source in (("llm", "generate", self.llm), ("asr", "transcribe", self.asr)):
            if source is not None:
                names = [name for name, model in args["models"].items() if model["task"] == task]
                name = usual if usual in names or not names else names[0]
                model = args["models"].setdefault(name, {"task": task})
                model |= {"source": source, "revision": None}  # a revision was the old source's
        if self.host is not None:
            config.setdefault("http_options", {})["host"] = self.host
            args["grpc"] = (args.get("grpc") or {}) | {"host": self.host}
        if self.port is not None:
            config.setdefault("http_options", {})["port"] = self.port
            args["grpc"] = {"port": self.port + 1} | (args.get("grpc") or {})


def parse(path: Path) -> dict[str, Any]:
    """With Serve's own options checked."""
    try:
        with path.open("rb") as file:
            config = yaml.load(file, _Loader)
    except OSError as error:
        raise SetupError(f"cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # the last for a date such as 2025-13-01
        raise SetupError(f"not valid YAML: {' '.join(str(error).split())}") from None

    _check_serve_options(config)
    return config


def read(path: Path, overrides: Overrides | None = None) -> dict[str, Any]:
    """With Parley's settings and models checked too, and the models' folders made absolute."""
    config = parse(path)
    ours = applications(config)
    if not ours:
        raise SetupError(f"no application has `import_path: {IMPORT_PATH}`.")
    if overrides:
        Settings.read(ours[0].get("args"))
        overrides.apply(config)
    for application in ours:
        settings, (host, port) = read_settings(application.get("args")), http_address(config)
        settings.check_exposure("http_options", host)
        ports = [each for each in (port, settings.grpc.port, settings.metrics.port) if each]
        if len(set(ports)) < len(ports):
            raise SetupError(f"http_options.port, grpc.port and metrics.port must differ, and they are {ports}.")
        for spec in settings.specs():
            sources.check(spec)
            model = application["args"]["models"][spec.name]
            model["source"] = _absolute(spec.source)
            if model.get("words"):
                read_words(model["words"])
                model["words"] = str(Path(model["words"]).expanduser().resolve())
            if model.get("adapters"):
                model["adapters"] = {name: _absolute(source) for name, source in model["adapters"].items()}
    return config


def http_address(config: dict[str, Any]) -> tuple[str, int]:
    options = config.get("http_options", {})
    return options.get("host", "0.0.0.0"), options.get("port", 8000)


def _absolute(source: str) -> str:
    folder = Path(source).expanduser()
    return str(folder.resolve()) if folder.is_dir() else source


def applications(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [each for each in config["applications"] if each["import_path"] == IMPORT_PATH]


def _check_serve_options(config: Any) -> None:
    """Serve itself passes over keys that it does not know."""
    _check_keys(config, ServeDeploySchema, "")
    _check_keys(config.get("http_options", {}), HTTPOptionsSchema, "http_options: ")
    listed = config.get("applications")
    for application in listed if isinstance(listed, list) else ():
        _check_keys(application, ServeApplicationSchema, "applications: ")
        overrides = application.get("deployments")
        for deployment in overrides if isinstance(overrides, list) else ():
            _check_keys(deployment, DeploymentSchema, "deployments: ")
    try:
        ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        raise SetupError(explain(error)) from None
    if (port := http_address(config)[1]) not in range(1, 65536):
        raise SetupError(f"http_options.port: should be a whole number from 1 to 65535, not {shown(port)}.")


def _check_keys(section: Any, schema: type[BaseModel], where: str) -> None:
    if not isinstance(section, dict):
        raise SetupError(f"{where}should be a mapping of keys to values, not {shown(section)}.")
    for key in section:
        if key not in schema.model_fields:
            raise SetupError(f"{where}unknown key {shown(key)}.{did_you_mean(key, schema.model_fields)}")

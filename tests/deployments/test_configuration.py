import json
import logging
import time

import pytest
import yaml

from parley.app.settings import Settings
from parley.deployments import variables
from parley.deployments.config import config_file
from parley.deployments.fingerprint import fingerprint
from parley.deployments.graph import read_settings
from parley.deployments.local import rollout
from parley.deployments.placement import Placement
from parley.engines.runtime import sources
from parley.engines.types import SetupError
from tests.support import tiny
from tests.support.models import GPT2, PARAKEET, ROOT, SMOL, WAV2VEC2, folder

SMALL = (ROOT / "configs/small.yaml").read_text()
ONE = "1" * 16
TWO = "2" * 16
SHORT = f"""
models:
  llm:
    task: generate
    source: {SMOL}
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    return config_file.read(tmp_path / "config.yaml")


@pytest.mark.parametrize("path", ["serve_config.yaml", "configs/small.yaml", "configs/laptop.yaml"])
def test_the_shipped_files_are_valid(path):
    folder(PARAKEET)
    assert config_file.read(ROOT / path)["http_options"] == {"host": "127.0.0.1", "port": 8000}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert read(tmp_path, SMALL.replace("\n", "\r\n"), encoding) == yaml.safe_load(SMALL)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("replicas: 1", "replica: 1", "workers: unknown key 'replica'. Did you mean 'replicas'?"),
        ("replicas: 1", "replicas: two", "workers.replicas: should be a valid integer, not 'two'."),
        ("replicas: 1", "replicas: 0", "workers.replicas: should be greater than 0, not 0."),
        ("device: auto", "device: gpus", "Did you mean 'gpu'?"),
        ("      models:", "      model:", "unknown key 'model'. Did you mean 'models'?"),
        ("task: generate", "task: generation", "models.llm.task: 'generation' is not one of"),
        ("task: generate", "tsak: generate", "models.llm: unknown key 'tsak'. Did you mean 'task'?"),
        ("task: transcribe", "task: generate", "is a speech model"),
        ("[ensemble, tensorrt_llm_bls]", "ensemble", "models.llm.aliases: should be a valid list"),
        ("[kaldi_online,", "[ensemble,", "'ensemble' names both llm and asr"),
        ("engine: auto", "engine: built-in", "Did you mean 'builtin'?"),
        ("engine: auto", "defaults: {beam_widht: 2}", "models.llm.defaults: unknown key 'beam_widht'"),
        ("engine: auto", "defaults: {beam_width: 2, n: 3}", "cannot return 3"),
        ("      workers:", "      metrics: {host: 0.0.0.0, port: 8002}\n      workers:", "metrics.host is 0.0.0.0"),
        ("quantization: auto", "quantization: int4", "models.asr.quantization"),
        ("quantization: none", "speculation: {drafts: small}", "models.llm.speculation"),
        ("      workers:", "      api_keys: secret\n      workers:", "api_keys: should be a valid list"),
        ("      workers:", "      api_keys: [a secret]\n      workers:", "api_keys.0.key: should be up to 512"),
        ("      workers:", "      api_keys: [[secret]]\n      workers:", "api_keys.0.key: should be"),
        ("      workers:", "      api_keys: [secret, secret]\n      workers:", "stands twice"),
        ("      workers:", "      allowed_origins: [a.example]\n      workers:", "a scheme and a host"),
        ("      workers:", "      grpc: {host: 0.0.0.0}\n      workers:", "grpc.host is 0.0.0.0, which is beyond"),
        ("host: 127.0.0.1", "host: 0.0.0.0", "`allow_anonymous: true`"),
        ("replicas: 1", "replicas: 3\n        autoscale: {max_replicas: 2, target: 1}", "is below replicas"),
        (SMOL, SMOL[:-1], f"Did you mean '{SMOL}'?"),
        (SMOL, "./models/missing", "there is no folder './models/missing'"),
        (SMOL, "not a name", "'not a name' is not a folder"),
        (WAV2VEC2, GPT2, "is a gpt2 model"),
        ("engine: auto", "revision: no-such-branch", "no-such-branch"),
        ("engine: auto", "pool: defualt", "models.llm.pool: there is no pool 'defualt'. Did you mean 'default'?"),
        ("      workers:", "      pools: {spare: {}}\n      workers:", "pools.spare: no model has this `pool`"),
        ("engine: auto", "engine: builtin\n          tensor_parallel_size: 2", "needs the vLLM engine"),
        ("engine: auto", "adapters: {asr: ./missing}", "'asr' names both"),
        ("engine: auto", "adapters: {sql: ./missing}", "models.llm.adapters.sql.source: there is no folder"),
        ("http_options:", "http_option:", "Did you mean 'http_options'?"),
        ("port: 8000", "port: eighty", "http_options.port"),
        ("    args:", "    arg:", "Did you mean 'args'?"),
        ("parley.serve:build", "parley:build", "no application has `import_path: parley.serve:build`"),
        ("  port", "\tport", "not valid YAML"),
        ("replicas: 1", "replicas: 1\n        replicas: 2", "'replicas' stands twice"),
        (SMALL, "", "should be a mapping"),
        (SMALL, SHORT.replace("models", "model"), "unknown key 'model'. Did you mean 'models'?"),
        (SMALL, SHORT + "grpc: {host: 0.0.0.0}", "grpc.host is 0.0.0.0, which is beyond"),
        (SMALL, SHORT + "http_options: {port: 9000}", "`models` cannot stand beside Serve's own options"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_stops_with_one_message_that_names_it(tmp_path, monkeypatch, right, wrong, message):
    for source in (SMOL, WAV2VEC2, GPT2):
        folder(source)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert right in SMALL
    with pytest.raises(SetupError) as caught:
        read(tmp_path, SMALL.replace(right, wrong))
    assert message in str(caught.value) and "\n" not in str(caught.value) and "secret" not in str(caught.value)


@pytest.mark.parametrize("keys", [f"{ONE}, {TWO}\n", json.dumps([ONE, {"name": "app", "key": TWO}])])
def test_keys_come_from_the_environment_too(tmp_path, monkeypatch, keys):
    monkeypatch.setenv("PARLEY_API_KEYS", keys)
    config = read(tmp_path, SMALL.replace("host: 127.0.0.1", "host: 0.0.0.0"))
    settings = read_settings(config["applications"][0]["args"])
    assert [key.key.get_secret_value() for key in settings.api_keys] == [ONE, TWO]


def test_a_folder_is_found_from_the_current_one(tmp_path, monkeypatch):
    tiny.save_decoder(tmp_path / "my model")
    monkeypatch.chdir(tmp_path)
    config = read(tmp_path, SMALL.replace(SMOL, "my model"))
    assert config["applications"][0]["args"]["models"]["llm"]["source"] == str(tmp_path.resolve() / "my model")


def test_a_revision_is_served_from_the_cache_when_offline(monkeypatch):
    cached = folder(SMOL)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert sources.fetch(sources.ModelSpec(name="llm", source=SMOL, revision=cached.name)) == cached


def test_slow_work_reports_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(sources, "PROGRESS_SECONDS", 0.01)
    with caplog.at_level(logging.INFO, "parley"), sources.reporting("Fetching x", lambda: "3 MB so far"):
        deadline = time.monotonic() + 30
        while len(caplog.messages) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
    assert caplog.messages[1].startswith("Fetching x: ") and caplog.messages[1].endswith("3 MB so far")


def test_the_default_file_fits_one_screen_and_names_only_the_two_variables():
    text = (ROOT / "serve_config.yaml").read_text()
    assert len(text.splitlines()) <= 35
    assert config_file.env_vars(yaml.safe_load(text)["controller_options"]) == variables.PROCESS_VARIABLES


def test_a_short_file_is_served_on_loopback_unless_the_command_says_otherwise(tmp_path):
    config = read(tmp_path, SHORT)
    (application,) = config_file.applications(config)
    assert config_file.http_address(config) == ("127.0.0.1", 8000)
    assert (application["name"], application["args"]) == ("parley", yaml.safe_load(SHORT))
    moved = config_file.read(tmp_path / "config.yaml", config_file.Overrides(port=9000))
    assert config_file.http_address(moved) == ("127.0.0.1", 9000)
    with pytest.raises(SetupError, match="beyond loopback"):
        config_file.read(tmp_path / "config.yaml", config_file.Overrides(host="0.0.0.0"))


def test_parley_serve_adds_the_variables_that_the_file_leaves_out(monkeypatch):
    monkeypatch.setattr(variables, "haproxy_can_run", lambda: True)
    own = {variables.NICENESS: "5", "OTHER": "1"}
    config = {"controller_options": {"runtime_env": {"env_vars": own}}}
    rollout.add_process_variables(config)
    assert config_file.env_vars(config["controller_options"]) == {variables.HOOK: "parley.processes.prepare"} | own


def test_a_file_with_tls_and_no_variables_keeps_the_proxy_that_speaks_it():
    config = {"http_options": {"ssl_keyfile": "a", "ssl_certfile": "b"}}
    rollout.add_process_variables(config)
    assert not config_file.asks_for_haproxy(config)


@pytest.mark.parametrize("path", ["configs/small.yaml", "tests/release/d6980d0/configs/small.yaml"])
def test_without_haproxy_the_default_proxy_is_used(monkeypatch, path):
    config = yaml.safe_load((ROOT / path).read_text())
    monkeypatch.setattr(variables, "haproxy_can_run", lambda: True)
    assert config_file.asks_for_haproxy(config)
    monkeypatch.setattr(variables, "haproxy_can_run", lambda: False)
    rollout.add_process_variables(config)
    assert config_file.env_vars(config["controller_options"])[variables.HAPROXY] == "0"
    assert not config_file.asks_for_haproxy(config)


def test_a_width_and_a_draft_in_the_current_folder_reach_the_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_decoder(tmp_path / "small")
    llm = {"task": "generate", "source": "small", "quantization": "int4", "speculation": {"draft": "./small"}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"models": {"llm": llm}}))
    (spec,) = Settings.read(config_file.read(tmp_path / "config.yaml")["applications"][0]["args"]).specs()
    assert (spec.quantization, spec.draft.source) == ("int4", str(tmp_path / "small"))


def test_only_keeps_one_model_and_drops_what_belonged_to_the_others():
    config = config_file.parse(ROOT / "configs/mixtral-8x22b-and-speech.yaml")
    config_file.Overrides(only=["asr"]).apply(config)
    settings = Settings.read(config["applications"][0]["args"])
    assert (list(settings.models), list(settings.pools)) == (["asr"], ["speech"])
    with pytest.raises(SetupError, match="Did you mean 'asr'"):
        config_file.Overrides(only=["ars"]).apply(config)
    with pytest.raises(SetupError, match="--llm: it replaces a model that --only leaves out"):
        config_file.Overrides(llm="Qwen/Qwen3-0.6B", only=["asr"]).apply(config)


def test_only_narrows_keys_and_overrides_and_never_opens_the_server():
    def only(name, keys):
        llm = {"task": "generate", "source": "a/b", "adapters": {"tuned": "a/c"}}
        models = {"llm": llm, "asr": {"task": "transcribe", "source": "a/d", "pool": "speech"}}
        args = {"models": models, "pools": {"speech": {}}, "api_keys": keys, "realtime": {"generate": "tuned"}}
        overrides = [{"name": each} for each in ("Ingress", "Worker", "Worker-speech")]
        application = {"import_path": config_file.IMPORT_PATH, "args": args, "deployments": overrides}
        config_file.Overrides(only=[name]).apply({"applications": [application]})
        return Settings.read(args), [each["name"] for each in application["deployments"]]

    listener = {"name": "listener", "key": ONE, "models": ["asr"]}
    settings, overridden = only("llm", ["any", listener, {"name": "both", "key": TWO, "models": ["asr", "tuned"]}])
    assert [(key.name, key.models) for key in settings.api_keys] == [("key-1", None), ("both", ["tuned"])]
    assert (settings.realtime.generate, overridden) == ("tuned", ["Ingress", "Worker"])
    with pytest.raises(SetupError, match="--only: none of the file's"):
        only("llm", [listener])


@pytest.mark.parametrize(
    ("args", "model", "needs_new_workers"),
    [
        ({"api_keys": ["a"], "limits": {"body_mb": 1}}, {"aliases": ["b"], "defaults": {"max_tokens": 1}}, False),
        ({"limits": {"requests": 1}}, {}, True),
        ({"workers": {"surge": True}}, {}, True),  # it sets how long a worker drains
        ({}, {"revision": "b"}, True),
        ({}, {"vllm": {"max_num_seqs": 1}}, True),
    ],
)
def test_workers_are_replaced_only_for_what_they_read(args, model, needs_new_workers):
    def of(args, model):
        settings = Settings.read({"models": {"llm": {"task": "generate", "source": "a/b"} | model}} | args)
        return fingerprint(settings, "default", Placement(gpus=0, threads=1, cpus=0, surge=True))

    assert (of(args, model) != of({}, {})) == needs_new_workers

"""deploy/Caddyfile under the real Caddy, with a certificate from an authority that only these tests trust."""

import base64
import hashlib
import json
import os
import socket
import ssl
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import soundfile
import tritonclient.grpc.aio as triton
from playwright.sync_api import expect, sync_playwright
from tritonclient.utils import InferenceServerException
from websockets.sync.client import connect

from load_tests.cluster import eventually, free_port
from load_tests.triton import chunks, output
from tests.app import conftest as servers
from tests.app.conftest import ENDLESS_TOKENS
from tests.support.browser import ONE_TURN, button, visit
from tests.support.models import CLIPS, ROOT
from tests.support.programs import program

tiny_running, tiny_server = servers.tiny_running, servers.tiny_server

DOMAIN = "parley.test"  # not `localhost`, where a browser allows a microphone even without TLS
KEY = "a-key-that-is-long-enough"
HEADERS = {"authorization": f"Bearer {KEY}"}
SAMPLES = CLIPS["train"].samples
# Nothing is asked of a public authority, put among the system's roots, or opened but the two ports on loopback.
PRIVATE = """{
	admin off
	local_certs
	skip_install_trust
	auto_https disable_redirects
	default_bind 127.0.0.1
}
import %s
"""


@dataclass
class Proxy:
    port: int
    grpc_port: int
    root: Path
    upstream: str

    @property
    def tls(self):
        return ssl.create_default_context(cafile=self.root)

    def certificate(self, port):
        """None until Caddy has made it."""
        with (
            suppress(OSError),
            socket.create_connection(("127.0.0.1", port)) as plain,
            self.tls.wrap_socket(plain, server_hostname=DOMAIN) as secure,
        ):
            return secure.getpeercert(binary_form=True)
        return None

    @contextmanager
    def request(self, method, path, headers=HEADERS, **more):
        headers = headers | {"host": f"{DOMAIN}:{self.port}"}
        url, name = f"https://127.0.0.1:{self.port}{path}", {"sni_hostname": DOMAIN}
        with (
            httpx.Client(verify=self.tls, timeout=60, trust_env=False) as http,
            http.stream(method, url, headers=headers, extensions=name, **more) as reply,
        ):
            yield reply

    def triton(self):
        options = [("grpc.ssl_target_name_override", DOMAIN), ("grpc.enable_http_proxy", 0)]
        address = f"127.0.0.1:{self.grpc_port}"
        return triton.InferenceServerClient(address, ssl=True, root_certificates=str(self.root), channel_args=options)


@contextmanager
def behind_caddy(server, folder, **args):
    command = [program("caddy"), "run", "--config", "Caddyfile"]
    (folder / "Caddyfile").write_text(PRIVATE % json.dumps(str(ROOT / "deploy/Caddyfile")))
    with server.ingress(**args) as url:
        proxy = Proxy(free_port(), free_port(), folder / "caddy/pki/authorities/local/root.crt", url)
        variables = dict.fromkeys(["HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"], str(folder)) | {
            "PARLEY_DOMAIN": DOMAIN,
            "PARLEY_TLS_PORT": str(proxy.port),
            "PARLEY_GRPC_TLS_PORT": str(proxy.grpc_port),
            "PARLEY_HTTP_ADDRESS": url.removeprefix("http://"),
            "PARLEY_GRPC_ADDRESS": server.grpc_of[url],
        }
        with subprocess.Popen(command, cwd=folder, env=os.environ | variables) as caddy:
            try:
                eventually(lambda: caddy.poll() or all(map(proxy.certificate, (proxy.port, proxy.grpc_port))))
                assert caddy.poll() is None
                yield proxy
            finally:
                caddy.kill()


@pytest.fixture
def proxy(tiny_server, tmp_path):
    with behind_caddy(tiny_server, tmp_path, api_keys=[KEY]) as proxy:
        yield proxy


def test_a_reply_streams_and_ends_when_its_client_leaves(proxy, tiny_server):
    body = {"text_input": "Hello", "max_tokens": ENDLESS_TOKENS, "ignore_eos": True}
    with proxy.request("POST", "/v2/models/llm/generate_stream", headers={}, json=body) as reply:
        assert reply.status_code == 401
    with proxy.request("POST", "/v2/models/llm/generate_stream", json=body) as reply:
        lines = reply.iter_lines()
        assert "text_output" in next(lines)
        assert tiny_server.http.get("/v2/status").json()["requests"] == 1
    tiny_server.assert_at_rest()


def test_a_websocket_gives_the_same_words_as_without_it(proxy):
    def transcribe(url, **more):
        with connect(f"{url}/v2/models/asr/stream", additional_headers=HEADERS, proxy=None, **more) as stream:
            stream.send(SAMPLES.tobytes())
            stream.send('{"type": "end"}')
            return json.loads(list(stream)[-1])["text"]

    plain = socket.create_connection(("127.0.0.1", proxy.port))
    words = transcribe(f"wss://{DOMAIN}:{proxy.port}", sock=plain, ssl=proxy.tls)
    assert words and words == transcribe(proxy.upstream.replace("http", "ws"))


async def test_a_grpc_stream_gives_the_same_words_as_without_it(proxy, tiny_server):
    async def transcribe(client):
        async def requests():
            for chunk in chunks(triton, SAMPLES, 1):
                yield chunk

        async with client:
            return [output(result, "TEXT") async for result, _ in client.stream_infer(requests(), headers=HEADERS)][-1]

    words = await transcribe(proxy.triton())
    assert words and words == await transcribe(triton.InferenceServerClient(tiny_server.grpc_of[proxy.upstream]))
    async with proxy.triton() as client:
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            await client.get_model_metadata("asr")


def test_the_page_hears_the_microphone(proxy, tmp_path):
    soundfile.write(voice := tmp_path / "voice.wav", ONE_TURN, 16000)
    openssl = [program("openssl"), "x509", "-inform", "DER", "-pubkey", "-noout"]
    public_key = subprocess.check_output(openssl, input=proxy.certificate(proxy.port)).splitlines()[1:-1]
    fingerprint = base64.b64encode(hashlib.sha256(base64.b64decode(b"".join(public_key))).digest()).decode()
    flags = [
        "--use-fake-device-for-media-stream",
        "--use-fake-ui-for-media-stream",
        f"--use-file-for-fake-audio-capture={voice}",
        "--disable-gpu",
        "--no-proxy-server",
        f"--host-resolver-rules=MAP {DOMAIN} 127.0.0.1, MAP * ~NOTFOUND",
        f"--ignore-certificate-errors-spki-list={fingerprint}",
    ]
    chromium = program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        with visit(browser, f"https://{DOMAIN}:{proxy.port}", refusals=["401"]) as page:
            expect(page.locator("#key")).to_be_focused()
            page.keyboard.type(f"{KEY}\n")
            expect(page.locator("#health")).to_have_text("1 worker ready")
            button(page, "Record").click()
            expect(page.locator(".final").first).to_contain_text("w")


def test_a_server_without_keys_refuses_what_it_forwards(tiny_server, tmp_path):
    with behind_caddy(tiny_server, tmp_path) as proxy, proxy.request("GET", "/v1/models", headers={}) as reply:
        assert reply.status_code == 403

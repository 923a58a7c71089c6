"""Another team's program on the cluster of `test_shared_cluster.py`. Usage: team.py CHECK URL"""

import asyncio
import shutil
import sys
from pathlib import Path

import pyarrow.parquet
import ray
from ray import serve

from parley import AsyncClient, Client, ClientError
from parley.stages import Generate, Transcribe

CLIPS = Path(__file__).parents[2] / "clips"
HARBOUR = (CLIPS / "harbour.flac").read_bytes()
CHAT = [{"role": "user", "content": "Hi"}]
ENDLESS = {"max_tokens": 60000, "ignore_eos": True}


async def until(check):
    async with asyncio.timeout(30):
        while not check():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def handle(client):
    whole = serve.get_app_handle("parley")
    streams = whole.options(stream=True)
    greedy = {"max_tokens": 8, "temperature": 0}
    for name, argument, options in [
        ("generate", "Once", greedy),
        ("generate", CHAT, greedy),
        ("transcribe", HARBOUR, {}),
    ]:
        assert await getattr(whole, name).remote(argument, **options) == getattr(client, name)(argument, **options)
        streamed = [each async for each in getattr(streams, f"{name}_stream").remote(argument, **options)]
        assert streamed == list(getattr(client, f"{name}_stream")(argument, **options))
    assert await whole.speak.remote("Hello.") == client.speak("Hello.")
    assert b"".join([part async for part in streams.speak_stream.remote("Hello.")]) == client.speak(
        "Hello.", format="pcm"
    )

    try:
        await whole.transcribe.remote(str(CLIPS / "harbour.flac"))
    except ClientError as error:
        assert error.code == "invalid_request"
    else:
        raise AssertionError("the ingress opened a path")

    calls = [whole.generate.remote("Once", **ENDLESS), streams.stream.remote("Once", **ENDLESS)]
    await anext(calls[1])
    await until(lambda: client.status()["requests"] == 2)
    for call in calls:
        call.cancel()
    await until(lambda: client.status()["requests"] == 0)

    @ray.remote
    def task(blocking, asynchronous):
        handled = serve.get_app_handle("parley").generate.remote("Once", **greedy).result()
        return handled, blocking.generate("Once", **greedy), asyncio.run(asynchronous.generate("Once", **greedy))

    assert await task.remote(client, AsyncClient(client.address.url)) == (client.generate("Once", **greedy),) * 3
    await until(lambda: ray.cluster_resources()["CPU"] - ray.available_resources()["CPU"] == 2)  # one for each worker


async def data(client):
    folder = Path.cwd() / "recordings"
    shutil.copytree(CLIPS, folder, ignore=shutil.ignore_patterns("*.tsv"))  # its README is no recording
    recordings = ray.data.read_binary_files(str(folder), include_paths=True)
    two = ray.data.ActorPoolStrategy(size=2)
    recordings.map_batches(Transcribe, batch_size=2, compute=two, num_cpus=0).write_parquet(
        str(folder.with_name("out"))
    )
    rows = pyarrow.parquet.read_table("out").to_pylist()
    assert sorted(Path(row["path"]).name for row in rows) == sorted(path.name for path in folder.iterdir())
    for row in rows:
        if row["path"].endswith(".flac"):
            expected = client.transcribe(row["path"])
            assert (row["text"], len(row["segments"]), row["error"]) == (expected.text, len(expected.segments), None)
        else:
            assert row["text"] is None and row["error"]

    options = {"max_tokens": 4, "temperature": 0}
    prompts = ray.data.from_items([{"chat": [{"role": "user", "content": str(number)}]} for number in range(6)])
    one = ray.data.ActorPoolStrategy(size=1)
    stage = {"fn_constructor_kwargs": {"column": "chat"} | options, "batch_size": 4, "compute": one, "num_cpus": 0}
    rows = prompts.map_batches(Generate, **stage).take_all()
    assert len(rows) == 6 and all(row["reply"] == client.generate(list(row["chat"]), **options).text for row in rows)


if __name__ == "__main__":
    ray.init("auto")
    with Client(sys.argv[2]) as client:
        asyncio.run({"handle": handle, "data": data}[sys.argv[1]](client))

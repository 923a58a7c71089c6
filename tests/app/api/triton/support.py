"""A gRPC stream through Triton's own client, and a reader for lattices."""

import asyncio
import math
import queue
import struct

import tritonclient.grpc as triton
import tritonclient.http

from load_tests.triton import chunks, output
from parley.app.speech.wording.bare import bare
from parley.bench.speech import END, stream
from tests.support.models import CLIPS


class Stream:
    def __init__(self, address, **headers):
        self.client, self._responses = triton.InferenceServerClient(address), queue.SimpleQueue()
        self.client.start_stream(lambda result, error: self._responses.put(error or result), headers=headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_stream(cancel_requests=True)
        self.client.close()

    def send(self, *requests, **more):
        for request in requests:
            self.client.async_stream_infer(**request | more)

    def next(self):
        return self._responses.get(timeout=120)

    def finish(self):
        """Half-close, and return all that is still to come."""
        self.client.stop_stream()
        return [self._responses.get() for _ in range(self._responses.qsize())]


def is_error(response):
    return isinstance(response, Exception)


def is_last(response):
    return response.get_response().parameters["triton_final_response"].bool_param


def finals(responses):
    """As Kaldi's client tells them: by a request id that ends in 1."""
    assert not [response for response in responses if is_error(response)]
    ids = [(response.get_response().id, response) for response in responses]
    return [(id.split("_")[0], output(response, "TEXT").decode()) for id, response in ids if id.endswith("1")]


def read_lattice(data):
    """Each state's arcs as (word, cost, frames, target), in the file's order."""
    offset = 4 + (4 + 6) + (4 + 16)
    _, _, _, start, count, _ = struct.unpack_from("<iiQqqq", data, offset)
    assert start == 0
    offset, states = offset + 40, []
    for _ in range(count):
        graph, _, _, arcs = struct.unpack_from("<ffiq", data, offset)
        offset += 20
        assert math.isinf(graph) == bool(arcs)
        states.append([])
        for _ in range(arcs):
            word, _, graph, acoustic, frames = struct.unpack_from("<iiffi", data, offset)
            offset += 24 + 4 * frames
            states[-1].append((word, graph + acoustic, frames, *struct.unpack_from("<i", data, offset - 4)))
    assert offset == len(data)
    return states


def best_path(states):
    """Its word ids. Also checks that arcs lead forward, and that all paths to a state take the same time."""
    best, times = {0: (0.0, [])}, {0: 0}
    for state, arcs in enumerate(states):
        for word, cost, frames, target in arcs:
            assert target > state and times.setdefault(target, times[state] + frames) == times[state] + frames
            way = best[state][0] + cost, best[state][1] + [word] * bool(word)
            best[target] = min(way, best.get(target, way))
    return best[len(states) - 1][1]


def symbol_table(server):
    lines = server.http.get("/v2/models/kaldi_online/words.txt").raise_for_status().text.splitlines()
    return {int(number): word for word, number in map(str.split, lines)}


def check_tritons_clients(server):
    """A sequence over HTTP and one over gRPC give the websocket's words, on a server that Ray runs."""
    samples = CLIPS["train"].samples
    said = asyncio.run(stream(server.url, [samples.tobytes(), END])).text
    expected = "".join(f"{bare(word)} " for word in said.split())
    with tritonclient.http.InferenceServerClient(server.url.removeprefix("http://")) as client:
        *_, last = (client.infer(**chunk) for chunk in chunks(tritonclient.http, samples, 1))
    with Stream(server.grpc) as call:
        call.send(*chunks(triton, samples, 1))
        assert finals(call.finish()) == [("1", expected)] and output(last, "TEXT").decode() == expected != ""

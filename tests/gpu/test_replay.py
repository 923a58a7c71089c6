"""Padded and replayed, the engines give what they give eagerly. Plain unittest, like its neighbour."""

import copy
import random
import threading
import unittest

import numpy as np
import torch

from load_tests import random_models, random_transducers
from load_tests.traced import graphs_for
from parley.engines.runtime.compute import finish
from parley.engines.runtime.devices import half_precision
from parley.engines.runtime.overlap import download, upload
from parley.engines.speech.models.torch_transducer import STEPS_PER_BLOCK
from parley.engines.speech.recogniser import Hints
from parley.engines.text.builtin.groups import Chunk
from parley.engines.text.builtin.torch_model import TorchModel
from tests.gpu.test_half_precision import similarity


def noise(*lengths):
    return [np.random.default_rng(length).normal(0, 0.1, length).astype(np.float32) for length in lengths]


def talkative(kind):
    """A tiny Parakeet whose words and durations depend on the audio. In float64, so that there are no near ties."""
    model = random_models.speech_model(kind, tiny=True).double()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.kaiming_normal_(parameter)
    if kind == "parakeet_tdt":
        model.config.max_symbols_per_step = 2
        model.joint.head.bias[-2:] = -2
        model.joint.head.bias[model.config.blank_token_id] = 4
    return model


def decoding_pair(model, blocks):
    """Replayed and eager, with NaN in every slot that has not been written."""
    pair = TorchModel(model), TorchModel(copy.deepcopy(model))
    pair[0].graphs, pair[1].graphs = graphs_for(model.device), None
    for each in pair:
        each.allocate(blocks)
        for states in caches(each):
            states.fill_(torch.nan)
    return pair


def caches(model):
    return [states for layer in model._cache.values() for states in layer]


def decode(pair, lengths, steps):
    """Prefill sequences of these lengths. Each step lists those that get a token, and yields both models' logits."""
    rng, lengths = random.Random(0), list(lengths)
    free = rng.sample(range(64), 64)
    tables = [[free.pop() for _ in range(length // 16 + 2)] for length in lengths]
    prompts = [Chunk(None, 0, rng.choices(range(250), k=n), 0, own, 0) for n, own in zip(lengths, tables, strict=True)]
    for model in pair:
        finish(model.forward(prompts))
    for members in steps:
        chunks = [Chunk(None, 0, [rng.randrange(250)], lengths[each], tables[each], 1) for each in members]
        yield [finish(model.forward(chunks)) for model in pair]
        for each in members:
            lengths[each] += 1


class Rehearsal(unittest.TestCase):
    """On the CPU, with tiny models and a stand-in for the capture."""

    device = torch.device("cpu")

    def setUp(self):
        self.enterContext(torch.no_grad())

    def test_decode_steps_equal_eager_ones_and_write_only_their_own_slots(self):
        pair = decoding_pair(random_models.decoder(tiny=True).to(self.device), blocks=64)
        # The second crosses into a new block, and the last into a longer bucket. Each bucket comes back after another.
        steps = [0, 1, 3], [3, 2, 1, 0], [2], [1, 3, 0], [0], [2, 0, 1], [0, 3, 2]
        for replayed, eager in decode(pair, (1, 15, 40, 254), steps):
            self.assertTrue(np.isfinite(eager).all())
            np.testing.assert_allclose(replayed, eager, atol=1e-4)
        for ours, reference in zip(*map(caches, pair), strict=True):
            torch.testing.assert_close(ours[: 64 * 16], reference[: 64 * 16], atol=1e-4, rtol=0, equal_nan=True)
        self.assertEqual((len(pair[0].graphs), pair[0].graphs.failed), (3, set()))

    def test_parakeet_says_what_it_says_eagerly_of_each_clip_alone(self):
        hints = [Hints(), Hints(alternatives=True), Hints(hotwords=(("7", 1.0),)), Hints()]
        for kind, graphs in ("parakeet_tdt", 2), ("parakeet_ctc", 1):
            with self.subTest(kind):
                model = talkative(kind).to(self.device)
                replayed, alone = (random_models.recogniser(model, batched) for batched in (True, False))
                replayed.graphs = graphs_for(self.device)
                for clips in noise(25600, 9000, 13000), noise(7000, 20100, 512, 18000):
                    ours, reference = (
                        finish(each.transcribe(clips, hints[: len(clips)])) for each in (replayed, alone)
                    )
                    for heard, expected in zip(ours, reference, strict=True):
                        self.assert_same_words(heard.words, expected.words)
                    self.assertGreater(sum(len(heard.words) for heard in ours), len(clips) * STEPS_PER_BLOCK)
                    self.assertTrue(any(word.alternatives for word in ours[1].words))
                self.assertEqual((len(replayed.graphs), replayed.graphs.failed), (graphs, set()))

    def test_nemotron_says_what_it_says_eagerly_of_each_clip_alone(self):
        model = random_transducers.transducer("nemotron3_5_asr", tiny=True).to(self.device, torch.float64)
        replayed, alone = (random_transducers.streaming_recogniser(model, 7, 16, batched) for batched in (True, False))
        replayed.model.graphs, alone.model.graphs = graphs_for(self.device), None
        speech = np.tile(random_transducers.sentence(), 4)
        clips = [speech[:120_000], speech[9000:60_000], speech[20_000:150_000]]
        hints = [Hints(), Hints(alternatives=True), Hints()]
        ours, reference = (finish(each.transcribe(clips, hints)) for each in (replayed, alone))
        for heard, expected in zip(ours, reference, strict=True):
            self.assertTrue(expected.words)
            self.assert_same_words(heard.words, expected.words)
        self.assertEqual((len(replayed.model.graphs), replayed.model.graphs.failed), (6, set()))

    def assert_same_words(self, ours, reference):
        def outline(words):
            return [
                (word.word, word.start, word.end, {alternative.words for alternative in word.alternatives})
                for word in words
            ]

        self.assertEqual(outline(ours), outline(reference))
        np.testing.assert_allclose(*([word.confidence for word in words] for words in (ours, reference)), atol=5e-4)

    def test_results_outlast_later_replays(self):
        def double(x):
            return (2 * x,)

        graphs, inputs = graphs_for(self.device), [torch.rand(size) for size in (2, 3, 2, 3)]
        results = [graphs.run(double, each)[0] for each in inputs]
        torch.testing.assert_close(torch.cat(results).cpu(), 2 * torch.cat(inputs))

    def test_a_failed_capture_is_logged_once_and_harms_no_other_graph(self):
        def square(x):
            return (x @ x,)

        def reads_back(x):
            return (x * x.sum().item(),)

        graphs = graphs_for(self.device)
        with self.assertLogs("parley", "WARNING") as logs:
            for size in 2, 3, 2:
                for function in square, reads_back:
                    x = torch.rand(size, size, device=self.device)
                    torch.testing.assert_close(graphs.run(function, x), function(x))
        self.assertEqual((len(logs.output), len(graphs)), (1, 2))


@unittest.skipUnless(torch.cuda.is_available(), "torch finds no GPU")
class OnGpu(Rehearsal):
    """With real graphs, from the default stream."""

    device = torch.device("cuda")

    def test_decode_steps_follow_eager_ones_at_real_size(self):
        pair = decoding_pair(random_models.decoder(tiny=False).to(self.device, half_precision(None)), blocks=64)
        for replayed, eager in decode(pair, (5, 40, 300), [[0, 1, 2], [1], [2, 0, 1]]):
            self.assertGreater(similarity(replayed, torch.from_numpy(eager)), 0.99)
        self.assertEqual((len(pair[0].graphs), pair[0].graphs.failed), (2, set()))

    def test_after_parakeets_warm_up_nothing_is_left_to_capture_at_real_size(self):
        model = random_models.speech_model("parakeet_tdt", tiny=False).to(self.device, half_precision(None))
        recogniser = random_models.recogniser(model)
        recogniser.warm_up()
        captured, clips = len(recogniser.graphs), noise(*range(4000, 320000, 3000))
        for heard in finish(recogniser.transcribe(clips, [Hints()] * len(clips))):
            self.assertTrue(heard.words and all(0 < word.confidence <= 1 for word in heard.words))
        self.assertEqual((len(recogniser.graphs), recogniser.graphs.failed), (captured, set()))

    def test_a_download_pauses_for_the_work_before_it_and_not_for_later_work(self):
        x = upload(torch.ones(1), self.device)
        finish(download(x + x))  # pinned memory is slow to get the first time
        torch.cuda._sleep(10**8)  # cycles
        work = download(x + x)
        has_arrived = next(work)
        self.assertFalse(has_arrived())
        torch.cuda._sleep(2 * 10**9)
        self.assertEqual(finish(work)[0].item(), 2)
        self.assertFalse(torch.cuda.current_stream().query())

    def test_another_thread_may_use_the_gpu_during_a_capture(self):
        sums = []

        def meddle():
            with torch.cuda.stream(torch.cuda.Stream()):  # a new stream has no cached memory, so this allocates
                sums.append(torch.ones(1 << 24, device=self.device).sum().item())

        def interrupted(x):
            (thread := threading.Thread(target=meddle)).start()
            thread.join()
            return (x + 1,)

        graphs = graphs_for(self.device)
        self.assertEqual(graphs.run(interrupted, torch.ones(1))[0].item(), 2)
        self.assertEqual((len(graphs), sums), (1, [1 << 24] * 2))


class OnAWorkersStream(OnGpu):
    def setUp(self):
        super().setUp()
        self.enterContext(torch.cuda.stream(torch.cuda.Stream(priority=-1)))

"""Each kernel beside its plain reference."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from parley.engines.kernels import formats, rowwise, subsampling, transducer
from parley.engines.kernels.linear import Linear, product
from parley.engines.kernels.packing import pack
from parley.engines.kernels.team import MEMBERS


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rounded(rows, max_integer):
    """To whole multiples of a scale for each row."""
    scales = rows.abs().amax(1, keepdim=True) / max_integer
    return (rows / scales).round() * scales


def max_without_overflow(rows):
    limits = torch.tensor([32767 >> shift for shift in range(8)])
    largest_sums = 127 * (limits * (rows.abs().sum(1) / rows.abs().amax(1))[:, None] + rows.shape[1])
    return (limits * (largest_sums <= 0.99 * 2**31)).amax(1, keepdim=True)


# What each format makes of the weights, and of the inputs.
ROUNDING = {
    "FLOAT32": lambda weight, x: (weight, x),
    "FLOAT16": lambda weight, x: (weight.half(), x),
    "BFLOAT16": lambda weight, x: (weight.bfloat16(), x),
    "BFLOAT16_PAIRS": lambda weight, x: (weight.bfloat16(), x.bfloat16()),
    "INT8_PAIRS": lambda weight, x: (rounded(weight, 127), rounded(x, max_without_overflow(x))),
    "INT8_QUADS": lambda weight, x: (rounded(weight, 127), rounded(x, 127)),
}


@pytest.mark.parametrize("name", ROUNDING)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (70, 33), (64, 2500)])
def test_linear_is_exact_for_its_format_and_the_same_in_any_batch(name, outputs, inputs):
    rng = np.random.default_rng(0)  # torch's draws differ in their last bits between x86 and Arm
    shapes = (outputs, inputs), outputs, (300, inputs)
    weight, bias, x = (torch.from_numpy(rng.standard_normal(shape, np.float32)) for shape in shapes)
    weight, x = ROUNDING[name](weight, x) if name.startswith("INT8") else (weight, x)  # so that no value is a tie
    linear = Linear(weight, bias, getattr(formats, name))
    whole, (stored, taken) = linear(x.numpy()), ROUNDING[name](weight, x)
    np.testing.assert_allclose(whole, taken.double() @ stored.double().T + bias, atol=5e-4)
    for rows in range(1, 27):
        assert np.array_equal(linear(x[rows : 2 * rows].numpy()), whole[rows : 2 * rows])


def hadamard(rows):
    """Each block of 64, turned so that it keeps its length. Turning twice restores it."""
    matrix = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / 8
    return (rows.unflatten(1, (-1, 64)).double() @ matrix.double()).flatten(1)


@pytest.mark.parametrize("form", [formats.INT8_BLOCKS, formats.INT4_BLOCKS], ids=["int8", "int4"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 64), (70, 192), (64, 2560)])
def test_blocks_are_exact_for_what_they_can_hold_and_the_same_in_any_batch(form, outputs, inputs):
    if form is formats.INT8_BLOCKS:
        weight = rounded(torch.randn(outputs, inputs), 127)
    else:  # each block has the levels as often as a normal distribution would, and a scale of its own
        levels = torch.tensor(formats.INT4_LEVELS).repeat_interleave(
            torch.tensor([1, 2, 2, 3, 5, 6, 6, 7, 7, 6, 6, 5, 3, 2, 2, 1])
        )
        blocks = levels[torch.rand(outputs, inputs // 64, 64).argsort()]
        weight = (blocks * 2.0 ** torch.randint(-8, -3, (outputs, inputs // 64, 1))).flatten(1)
    x = rounded(torch.randn(300 * inputs // 64, 64) * torch.rand(300 * inputs // 64, 1), 127).view(300, inputs)
    weight, x, bias = hadamard(weight), hadamard(x), torch.randn(outputs)
    linear = Linear(weight.float(), bias, form)
    whole = linear(x.numpy())
    np.testing.assert_allclose(whole, x @ weight.T + bias, atol=5e-4)
    for rows in range(1, 27):
        assert np.array_equal(linear(x[rows : 2 * rows].numpy()), whole[rows : 2 * rows])


@pytest.mark.parametrize(
    ("form", "error"), [(formats.INT8_BLOCKS, 0.012), (formats.INT4_BLOCKS, 0.095)], ids=["int8", "int4"]
)
def test_blocks_of_any_width_keep_their_accuracy_under_heavy_tails(form, error):
    weight, x = torch.randn(100, 1001) ** 3, torch.randn(50, 1001) ** 3
    exact = (x @ weight.T).numpy()
    assert (Linear(weight, form=form)(x.numpy()) - exact).std() < error * exact.std()


@pytest.mark.parametrize("form", [formats.INT8_BLOCKS, formats.INT4_BLOCKS], ids=["int8", "int4"])
def test_blocks_keep_zeros_and_what_is_not_finite(form):
    x, weight = np.ones((4, 100), np.float32), torch.randn(3, 100)
    x[1], x[2, 7], x[3, 7] = 0, np.nan, np.inf
    weight[1], weight[2, 7] = 0, torch.nan
    y = Linear(weight, form=form)(x)
    assert np.isfinite(y[0, 0]) and y[1, 0] == 0 and abs(y[0, 1]) < 1e-20
    assert not np.isfinite(y[2:]).any() and np.isnan(y[:, 2]).all()


@pytest.mark.parametrize("form", [formats.INT8_PAIRS, formats.INT8_QUADS])
def test_integer_sums_never_overflow_and_a_bad_row_stays_visible_and_alone(form):
    x = np.ones((4, 30000), np.float32)
    x[1], x[2, 7], x[3, 7] = 0, np.nan, np.inf
    y = Linear(torch.ones(1, 30000), form=form)(x)[:, 0]
    assert y[:2] == pytest.approx([30000, 0]) and not np.isfinite(y[2:]).any()


def test_an_outlier_in_a_wide_row_does_not_drown_the_rest():
    x, weight = np.ones((1, 16384), np.float32), torch.ones(1, 16384)
    x[0, 0], weight[0, 0] = 32767 / 4, 0
    assert Linear(weight, form=formats.INT8_PAIRS)(x)[0, 0] == pytest.approx(16383)


def test_weights_of_any_other_type_become_float32():
    assert Linear(torch.ones(1, 3, dtype=torch.float64))(np.ones((1, 3), np.float32)) == 3


@pytest.mark.parametrize("members", [1, 3, 7])
def test_a_team_of_any_size_gives_the_same_bits(members):
    weight, x = torch.randn(500, 300), torch.randn(100, 300).numpy()
    y = product(np.zeros((MEMBERS + members, 16), np.int64), x, pack(weight, None, formats.FLOAT32))
    assert np.array_equal(y[:, :500], Linear(weight)(x))


def test_exp_is_close_over_its_whole_range_and_keeps_nan():
    for x in np.linspace(-87, 87, 2001, dtype=np.float32):
        assert rowwise.exp(x) == pytest.approx(np.exp(np.float64(x)), rel=3e-7, abs=0)
    assert np.isnan(rowwise.exp(np.float32("nan")))


@pytest.mark.parametrize("width", [1, 7, 100, 1024])
def test_rowwise_kernels(width):
    x, weight, bias = 5 * torch.randn(width), torch.randn(width), torch.randn(width)
    close = {"atol": 1e-5, "rtol": 1e-5}

    def changed(kernel, *arguments):
        kernel(row := x.numpy().copy(), *arguments)
        return row

    np.testing.assert_allclose(changed(rowwise.silu), F.silu(x), **close)
    normed = changed(rowwise.layer_norm, weight.numpy(), bias.numpy(), 1e-5)
    np.testing.assert_allclose(normed, F.layer_norm(x, (width,), weight, bias), atol=1e-4)
    normed = changed(rowwise.rms_norm, weight.numpy(), 1e-6)
    np.testing.assert_allclose(normed, F.rms_norm(x, (width,), weight, 1e-6), **close)
    np.testing.assert_allclose(changed(rowwise.soft_cap, np.float32(3)), 3 * torch.tanh(x / 3), **close)
    x *= 30
    np.testing.assert_allclose(changed(rowwise.softmax), x.softmax(0), **close)


def test_two_likeliest():
    logits = 4 * torch.randn(1000)
    logits[::3] = -torch.inf
    logprobs, tokens = logits.log_softmax(0).topk(2)
    assert transducer.two_likeliest(logits.numpy()) == pytest.approx((*tokens.tolist(), *logprobs.tolist()), abs=1e-5)


def test_lstm_cell():
    plain, x, hidden, cell = torch.nn.LSTMCell(5, 20).requires_grad_(False), torch.randn(5), *torch.randn(2, 20)
    gates = F.linear(x, plain.weight_ih, plain.bias_ih) + F.linear(hidden, plain.weight_hh, plain.bias_hh)
    expected = plain(x, (hidden, cell))
    rowwise.lstm_cell(gates.numpy(), cell.numpy(), hidden.numpy())
    np.testing.assert_allclose(torch.stack([hidden, cell]), torch.stack(expected), atol=1e-6)


@pytest.mark.parametrize("times", [1, 6, 7, 8, 9])
def test_subsampling(times):
    x, (first, second), biases = torch.randn(1, times, 10), torch.randn(2, 8, 1, 3, 3), torch.randn(2, 8)
    between = F.conv2d(x, first, biases[0], stride=2, padding=1).relu()
    expected = F.conv2d(between, second, biases[1], stride=2, padding=1, groups=8).permute(1, 2, 0)
    x, between, first, second = (
        part.permute(1, 2, 0).contiguous().numpy() for part in (x, between, first[:, 0], second[:, 0])
    )
    np.testing.assert_allclose(subsampling.halve(between, second, biases[1].numpy()), expected, atol=1e-4)
    quartered = subsampling.quarter(x, first, biases[0].numpy(), second, biases[1].numpy())
    np.testing.assert_allclose(quartered, expected, atol=1e-4)

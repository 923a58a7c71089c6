"""Each kernel beside its plain reference."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from engines.kernels import conformer, rowwise
from engines.kernels.linear import Linear


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (70, 33), (64, 2500)])
def test_linear_is_exact_for_its_weights_and_the_same_in_any_batch(dtype, outputs, inputs):
    weight, bias, x = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs), torch.randn(300, inputs)
    linear = Linear(weight, bias)
    whole = linear(x.numpy())
    np.testing.assert_allclose(whole, x.double() @ weight.double().T + bias, atol=5e-4)
    for rows in range(1, 27):
        assert np.array_equal(linear(x[rows : 2 * rows].numpy()), whole[rows : 2 * rows])


def test_exp_is_close_over_its_whole_range_and_keeps_nan():
    for x in np.linspace(-87, 87, 2001, dtype=np.float32):
        assert rowwise.exp(x) == pytest.approx(np.exp(np.float64(x)), rel=3e-7, abs=0)
    assert np.isnan(rowwise.exp(np.float32("nan")))


@pytest.mark.parametrize("width", [1, 7, 100, 1024])
def test_rowwise_kernels(width):
    x, weight, bias = 5 * torch.randn(3, width), torch.randn(width), torch.randn(width)
    close = {"atol": 1e-5, "rtol": 1e-5}
    np.testing.assert_allclose(rowwise.silu(x.numpy().copy()), F.silu(x), **close)
    normed = rowwise.layer_norm(x.numpy(), weight.numpy(), bias.numpy(), 1e-5)
    np.testing.assert_allclose(normed, F.layer_norm(x, (width,), weight, bias), atol=1e-4)
    row = x[0].numpy().copy()
    rowwise.rms_norm(row, weight.numpy(), 1e-6, row)
    np.testing.assert_allclose(row, F.rms_norm(x[0], (width,), weight, 1e-6), **close)
    row = 30 * x[1].numpy()
    rowwise.softmax(row)
    np.testing.assert_allclose(row, (30 * x[1]).softmax(0), **close)


def test_lstm_cell():
    plain, x, hidden, cell = torch.nn.LSTMCell(5, 20).requires_grad_(False), torch.randn(3, 5), *torch.randn(2, 3, 20)
    gates = F.linear(x, plain.weight_ih, plain.bias_ih) + F.linear(hidden, plain.weight_hh, plain.bias_hh)
    expected = plain(x, (hidden, cell))
    rowwise.lstm_cell(gates.numpy(), cell.numpy(), hidden.numpy())
    np.testing.assert_allclose(torch.stack([hidden, cell]), torch.stack(expected), atol=1e-6)


@pytest.mark.parametrize("inputs", [1, 8])
@pytest.mark.parametrize("times", [1, 6, 7])
def test_halve(inputs, times):
    x, weight, bias = torch.randn(inputs, times, 10), torch.randn(8, 1, 3, 3), torch.randn(8)
    arrays = (part.contiguous().numpy() for part in (x.permute(1, 2, 0), weight[:, 0].permute(1, 2, 0), bias))
    expected = F.conv2d(x, weight, bias, stride=2, padding=1, groups=inputs).permute(1, 2, 0)
    np.testing.assert_allclose(conformer.halve(*arrays), expected, atol=1e-5)


def test_gated_convolution_stays_inside_each_segment():
    x, weight, bias = torch.randn(20, 32), torch.randn(16, 1, 9), torch.randn(16)
    expected = [F.conv1d(F.glu(part).T, weight, bias, padding=4, groups=16).T for part in x.split([1, 12, 7])]
    taps, bounds = weight[:, 0].T.contiguous().numpy(), np.array([0, 1, 13, 20])
    np.testing.assert_allclose(
        conformer.gated_convolution(x.numpy(), taps, bias.numpy(), bounds), torch.cat(expected), atol=1e-5
    )

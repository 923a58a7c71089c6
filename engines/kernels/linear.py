"""Matrix products against weights that were packed into panels at load."""

import numba
import numpy as np
import torch

from engines.kernels.target import LANES, PANEL, aligned_zeros, kernel
from engines.kernels.tile import at, times_panel

_BITS = {torch.bfloat16: np.uint16, torch.float16: np.int16, torch.float32: np.float32}

# One block of the input stays in a core's L2 cache while the panels stream past it.
BLOCK_ROWS, BLOCK_DEPTH = 144, 1024


@kernel()
def padded(width: int) -> int:
    return (width + PANEL - 1) // PANEL * PANEL


def empty_panels(shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    """Room for weights of shape [..., outputs, inputs]."""
    *stack, outputs, inputs = shape
    return aligned_zeros((*stack, -(-outputs // PANEL), inputs, PANEL), _BITS[dtype])


def pack(weight: torch.Tensor, panels: np.ndarray | None = None) -> np.ndarray:
    """Lay [outputs, inputs] out as [panels, inputs, PANEL], in the weight's own precision."""
    if panels is None:
        panels = empty_panels(tuple(weight.shape), weight.dtype)
    count, inputs, _ = panels.shape
    halves = torch.nn.functional.pad(weight.detach(), (0, 0, 0, count * PANEL - len(weight)))
    halves = halves.reshape(count, 2, LANES, inputs)
    lines = halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)
    torch.from_numpy(panels).view(weight.dtype).view(lines.shape).copy_(lines)
    return panels


@kernel(parallel=True)
def _multiply_block(x: np.ndarray, panels: np.ndarray, y: np.ndarray, start: int, depth: int, add: bool) -> None:
    for index in numba.prange(len(panels)):
        p = np.int64(index)
        panel, out = at(panels, (p, start, 0)), at(y, (0, p * PANEL))
        times_panel(len(x), at(x, (0, start)), x.shape[1], panel, PANEL, out, y.shape[1], depth, add)


@kernel()
def matmul(x: np.ndarray, panels: np.ndarray, y: np.ndarray, add: bool) -> None:
    """y = (or +=) x @ weight.T on all cores. `y` is as wide as the panels; `x` may be wider than they are deep."""
    depth = panels.shape[1]
    blocks = (len(x) + BLOCK_ROWS - 1) // BLOCK_ROWS
    step = depth if depth < 2 * BLOCK_DEPTH else BLOCK_DEPTH
    for block in range(blocks):
        rows = slice(len(x) * block // blocks, len(x) * (block + 1) // blocks)
        for start in range(0, depth, step):
            _multiply_block(x[rows], panels, y[rows], start, min(step, depth - start), add or start > 0)


class Linear:
    """A linear layer on float32 arrays."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        self.outputs = len(weight)
        self._panels = pack(weight.flatten(1))
        self._bias = None if bias is None else bias.detach().float().numpy().copy()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        assert x.shape[1] == self._panels.shape[1]
        y = np.empty((len(x), len(self._panels) * PANEL), np.float32)
        matmul(np.require(x, np.float32, ("C", "W")), self._panels, y, False)
        y = y[:, : self.outputs]
        if self._bias is not None:
            y += self._bias
        return y

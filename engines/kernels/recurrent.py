"""An LSTM over many short runs of frames."""

import numpy as np

from engines.kernels.rowwise import lstm_cell
from engines.kernels.target import PANEL, kernel
from engines.kernels.tile import at, times_panel


@kernel()
def lstm_scan(gates: np.ndarray, recurrent: np.ndarray, bounds: np.ndarray, states: np.ndarray) -> np.ndarray:
    """The state after each frame. `gates` holds the inputs' share; `states` is [run, hidden and cell, size]."""
    size = states.shape[2]
    outputs = np.empty((len(gates), 2, size), np.float32)
    for run in range(len(states)):
        hidden, cell = states[run, 0:1], states[run, 1:2]
        for frame in range(bounds[run], bounds[run + 1]):
            for p in range(len(recurrent)):
                panel, target = at(recurrent, (p, 0, 0)), at(gates, (frame, p * PANEL))
                times_panel(1, at(hidden, (0, 0)), size, panel, PANEL, target, 0, size, True)
            lstm_cell(gates[frame : frame + 1], cell, hidden)
            for i in range(size):
                outputs[frame, 0, i], outputs[frame, 1, i] = hidden[0, i], cell[0, i]
    return outputs

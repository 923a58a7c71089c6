"""From a checkpoint to packed arrays, one layer at a time, so that the plain weights are never all in memory."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from parley.engines.kernels import formats, weight_cache
from parley.engines.kernels.formats import Format
from parley.engines.kernels.packing import empty_matrices, pack
from parley.engines.kernels.target import PANEL
from parley.engines.kernels.weight_cache import Arrays, Piece
from parley.engines.runtime import fingerprints, heap, model_files
from parley.engines.text.builtin.on_kernels import balance
from parley.engines.text.builtin.on_kernels.architecture import Architecture
from parley.engines.text.builtin.on_kernels.checkpoint import MATRICES, NORMS, Checkpoint, Layer, Projection
from parley.engines.types import Precision

ARRAYS = ("embeddings", *NORMS, *MATRICES, "final_norm", "head")
MIN_CACHED_BYTES = 32 << 20  # a smaller checkpoint is packed in no time
SLICE_ROWS = 16 * PANEL


def load_arrays(folder: Path, architecture: Architecture, precision: Precision) -> Arrays:
    pieces = functools.partial(_pieces, folder, architecture, precision)
    files = [path.stat() for path in model_files.weight_files(folder)]
    if sum(file.st_size for file in files) < MIN_CACHED_BYTES:
        return weight_cache.in_memory(pieces())
    # The fingerprint reads only samples, so it could miss a small edit, which a file's time does not.
    code = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    version = fingerprints.combine(fingerprints.of_folder(folder), [file.st_mtime_ns for file in files], code)
    arrays = weight_cache.load(f"{folder.resolve()} {precision}", version, ARRAYS, pieces)
    heap.trim()
    return arrays


def format_of(precision: Precision, stored: torch.dtype) -> Format:
    if precision is Precision.FLOAT:
        return formats.exact(stored)
    if precision is Precision.BFLOAT16:
        return formats.fastest(precision)
    return formats.INT8_BLOCKS if precision is Precision.INT8 else formats.INT4_BLOCKS


def _pieces(folder: Path, architecture: Architecture, precision: Precision) -> Iterator[Piece]:
    checkpoint = Checkpoint(folder, architecture)
    form = format_of(precision, checkpoint.matrix_type())
    yield from _embedding_pieces(checkpoint.embeddings())

    calibration = balance.Calibration(architecture, checkpoint.embeddings()) if form.in_blocks else None
    for number in range(architecture.layers):
        layer = checkpoint.layer(number)
        if calibration:
            energies = calibration.advance(number, _pack_layer(layer, formats.INT8_BLOCKS))
            arrays = _pack_balanced_layer(layer, form, energies, architecture)
        else:
            arrays = _pack_layer(layer, form)
        for name, array in arrays.items():
            yield Piece(name, architecture.layers, array)

    norm = checkpoint.final_norm()
    head = checkpoint.head()
    form = format_of(precision, head.dtype)
    factors = None
    if calibration:
        factors = balance.factors(calibration.energy_after_norm(norm), balance.column_energy(head))
        norm = norm / factors
    yield Piece("final_norm", len(norm), norm)
    for rows in head.split(SLICE_ROWS):
        yield Piece("head", -(-len(head) // PANEL), _pack_matrix(Projection(rows, None), form, factors)[0])


def _embedding_pieces(embeddings: torch.Tensor) -> Iterator[Piece]:
    for rows in embeddings.split(SLICE_ROWS):
        raw = rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else rows
        yield Piece("embeddings", len(embeddings), raw.numpy())


def _pack_layer(layer: Layer, form: Format) -> Arrays:
    """As a stack of one."""
    norms = {name: norm[None] for name, norm in layer.norms.items()}
    return norms | {name: _pack_matrix(projection, form) for name, projection in layer.projections.items()}


def _pack_balanced_layer(layer: Layer, form: Format, energies: Arrays, architecture: Architecture) -> Arrays:
    """Whatever makes a matrix's inputs is divided by their factors, so the kernels have nothing more to do."""
    weight_energies = {name: balance.column_energy(each.weight) for name, each in layer.projections.items()}
    factors = {name: balance.factors(energies[name], weight_energies[name]) for name in MATRICES}
    # The heads that share their values must share their factors.
    by_kv_head = (architecture.kv_heads, -1, architecture.head_size)
    pooled = (each["output"].reshape(by_kv_head).mean(1, keepdims=True) for each in (energies, weight_energies))
    value_factors = balance.factors(*pooled)
    factors["output"] = value_factors.repeat(architecture.heads // architecture.kv_heads, axis=1).ravel()

    arrays = {name: norm[None] for name, norm in layer.norms.items()}
    arrays["attention_norm"] = arrays["attention_norm"] / factors["qkv"]
    arrays["mlp_norm"] = arrays["mlp_norm"] / factors["gate_up"]
    last_outputs = {"qkv": value_factors.ravel(), "gate_up": factors["down"]}  # the values, and the ups
    for name, projection in layer.projections.items():
        arrays[name] = _pack_matrix(projection, form, factors[name], last_outputs.get(name))
    return arrays


def _pack_matrix(
    projection: Projection, form: Format, factors: np.ndarray | None = None, divisors: np.ndarray | None = None
) -> np.ndarray:
    """As a stack of one. `factors` multiply each input's weights, and `divisors` divide the last of the outputs."""
    weight, bias = projection
    output_factors = torch.ones(len(weight))
    if divisors is not None:
        output_factors[-len(divisors) :] /= torch.from_numpy(divisors)
    stack = empty_matrices((1,), len(weight), weight.shape[1], form)
    for first in range(0, len(weight), SLICE_ROWS):
        outputs = slice(first, first + SLICE_ROWS)
        rows = weight[outputs]
        if factors is not None:
            rows = rows * torch.from_numpy(factors) * output_factors[outputs, None]
        biases = None if bias is None else bias[outputs] * output_factors[outputs]
        pack(rows, biases, form, stack[0, first // PANEL : (first + SLICE_ROWS) // PANEL])
    return stack

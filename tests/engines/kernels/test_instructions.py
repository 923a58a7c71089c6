"""The instructions that the tile is compiled to. `.ci/arm` runs these for Arm on any machine."""

import re

import numba
import numpy as np
import pytest
from numba import types
from numpy._core._multiarray_umath import __cpu_features__

from parley.engines.kernels import formats
from parley.engines.kernels.target import ARM, ROWS
from parley.engines.kernels.tile import times_weights
from parley.engines.types import Precision

# On Arm NumPy is asked, so that a mistake in the kernels' own detection shows.
HAS_DOT_PRODUCT = __cpu_features__["ASIMDDP"] if ARM else formats.HAS_VNNI


def assembly(form: formats.Format) -> str:
    """Compiled anew, because Numba cannot show the code that it has read from its cache."""
    rows = types.CPointer(types.float32), types.int64
    panel = types.CPointer(numba.from_dtype(np.dtype(form.element))), types.int64
    signature = (types.int64, *rows, *panel, *rows, types.int64, types.boolean)
    tile = numba.jit(**times_weights.targetoptions)(times_weights.py_func)
    tile.compile(signature)
    return tile.inspect_asm(signature)


@pytest.mark.parametrize("name", ["INT8_QUADS", "INT8_BLOCKS", "INT4_BLOCKS"])
def test_bytes_are_multiplied_by_the_dot_product_where_the_processor_has_one(name: str) -> None:
    instruction, per_row = ("sdot", 4) if ARM else ("vpdpbusd", 2)
    found = len(re.findall(rf"\s{instruction}\b", assembly(getattr(formats, name))))
    if HAS_DOT_PRODUCT:
        assert found >= per_row * sum(range(1, ROWS + 1))  # there is a loop for each number of rows
    else:
        assert found == 0


def test_int8_rounds_its_inputs_to_bytes_only_where_there_is_a_dot_product() -> None:
    assert formats.fastest(Precision.INT8) is (formats.INT8_QUADS if HAS_DOT_PRODUCT else formats.INT8_PAIRS)

"""Facts about a worker's GPU."""

import torch


def half_precision(stored: torch.dtype | None) -> torch.dtype:
    """The 16-bit type for a checkpoint: its own if it has one and the GPU computes in it."""
    if stored != torch.float16 and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16

"""Test-only vLLM platform: PyPI's CUDA wheel on a CPU, kernels in plain torch."""

import os


def register():
    if os.environ.get("TORCH_CPU_VLLM") == "1":
        return "vllm_torch_cpu.platform.TorchCpuPlatform"
    return None

"""Selection of the device and the floating-point precision in which networks run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from monai_ext.background import limit_to_cpu_quota
from monai_ext.errors import InputError, select_option

__all__ = ["select_device"]

DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
INFERENCE_PRECISIONS = DTYPES | {"int8": torch.int8}


def select_device(require_torchrun: bool = False) -> torch.device:
    """Return this process's CUDA GPU if there is one, else the CPU. Macs use the CPU.

    Args:
        require_torchrun: raise an `InputError` unless torchrun started this process.
    """
    if require_torchrun and "LOCAL_RANK" not in os.environ:
        raise InputError(
            "The multi-GPU configs are started by torchrun. Leave them out for a single process."
        )
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def apply_cpu_quota() -> None:
    """Lower torch's thread count to the cgroup's CPU quota, unless `OMP_NUM_THREADS` specifies it."""
    thread_count = limit_to_cpu_quota(torch.get_num_threads())
    if thread_count < torch.get_num_threads() and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(thread_count)


def select_dtype(precision: str, device: torch.device, training: bool) -> torch.dtype:
    """Return the dtype for `precision`. "auto" is 16-bit only in hardware, since emulation is slow."""
    if specified := select_option("precision", precision, DTYPES):
        return specified
    if device.type == "cuda":
        use_bfloat16 = training and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if use_bfloat16 else torch.float16
    capabilities = torch.cpu.get_capabilities()
    in_hardware = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    # ONEDNN_MAX_CPU_ISA=AVX2 stops oneDNN from using that hardware.
    return torch.bfloat16 if in_hardware and torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32


@contextmanager
def disable_tf32(dtype: torch.dtype) -> Iterator[None]:
    """Make convolutions use all of float32's mantissa, if `dtype` is float32. cuDNN defaults to TF32."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous = convolutions.fp32_precision
    if dtype == torch.float32:
        convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous


def to_device_tensor(reference: torch.Tensor, values: Any) -> torch.Tensor:
    """Return `values` as float32 on `reference.device`. Unlike `new_tensor`, this does not synchronize."""
    return torch.tensor(values, dtype=torch.float32).to(reference.device, non_blocking=True)

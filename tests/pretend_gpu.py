"""A simulated "cuda" device that computes on the CPU and enforces CUDA's rules on mixing devices.

It detects tensors on the wrong device, and lists the calls that would synchronize with the GPU. It does not
model CUDA's kernels, memory or speed.
"""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
HOST_READS = {
    "item",
    "tolist",
    "equal",
    "nonzero",
    "unique",
    "__bool__",
    "__float__",
    "__int__",
    "__format__",
}
CROSS_DEVICE_CALLS = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
INDEXING = {"__getitem__", "__setitem__"}
FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}


def _list_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def _mark_on_gpu(result):
    for tensor in _list_tensors(result):
        tensor.untyped_storage().on_gpu = True
    return result


class _CudaRulesMode(TorchFunctionMode):
    def __init__(self, sync_calls):
        super().__init__()
        self.sync_calls = sync_calls

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        with torch._C.DisableTorchFunction():
            tensors = _list_tensors((args, kwargs))
            on_gpu = any(map(_is_on_gpu, tensors))
            cpu_tensors = [tensor for tensor in tensors if tensor.dim() and not _is_on_gpu(tensor)]
        if name in ("_parse_to", "device") and not tensors:
            return func(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._move(args[0], args[1:] if name == "to" else ("cpu",), kwargs)
        if on_gpu and name in ("device", "is_cuda", "is_cpu"):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if on_gpu and cpu_tensors:
            if name not in CROSS_DEVICE_CALLS and not (name in INDEXING and _is_on_gpu(args[0])):
                raise RuntimeError(f"{name}: expected all tensors to be on the same device")
            self.sync_calls.append(name)
            return self._call_across_devices(func, name, args, kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        if on_gpu and name in HOST_READS | FROM_PYTHON:
            self.sync_calls.append(name)
        result = func(*args, **kwargs)
        if name in FROM_PYTHON and on_gpu:
            result = result.clone()
        return _mark_on_gpu(result) if on_gpu else result

    def _call_across_devices(self, func, name, args, kwargs):
        result = func(*args, **kwargs)
        return _mark_on_gpu(result) if name == "__getitem__" else result

    def _move(self, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        on_gpu = _is_on_gpu(tensor) if device is None else device.type == "cuda"
        if args and isinstance(args[0], torch.Tensor):
            on_gpu = _is_on_gpu(args[0])
        crosses = on_gpu != _is_on_gpu(tensor)
        if crosses and not non_blocking:
            self.sync_calls.append("to")
        layout = layout or torch.preserve_format
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout)
        return _mark_on_gpu(result) if on_gpu else result


@contextmanager
def pretend_gpu():
    """Yield the list of the calls that would have synchronized with the GPU. Use `precision="float32"`."""
    sync_calls = []
    run, generator = threading.Thread.run, torch.Generator

    def run_in_mode(thread):
        with _CudaRulesMode(sync_calls):
            run(thread)

    with pytest.MonkeyPatch.context() as patch, _CudaRulesMode(sync_calls):
        patch.setattr(threading.Thread, "run", run_in_mode)
        patch.setattr(torch, "Generator", lambda device="cpu": generator())
        yield sync_calls

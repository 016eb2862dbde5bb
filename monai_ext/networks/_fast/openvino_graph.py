"""Conversion of a 3D `OrganNet`'s layers to an OpenVINO model with int8 convolutions.

The layers run on a `GraphTensor`, which turns each torch call into a node. So the architecture is written
once, and conversion needs neither an export nor a forward pass.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

# `import openvino` reports to Google Analytics, unless importing its telemetry package fails.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402
from openvino import opset13 as ops  # noqa: E402

# Activations are integers in this range. ELU's outputs are above -1, so few of the 256 are negative.
MIN_LEVEL, MAX_LEVEL = -20, 235
# Rounding adds up to 1 to a weight, and up to 2 to the sum of two.
MAX_WEIGHT_LEVEL = 126
# Never freed: a Core owns a thread's alternate signal stack, without which the next signal is a segfault.
CORE = openvino.Core()


class CompiledLayers:
    """Compile `layers` for any batch size, and any spatial size that each of its levels halves exactly.

    Args:
        layers: an encoder, a decoder and a head, with their normalization fused.
        in_channels: number of input channels.
        activation_maxima: for each ELU in order of execution, the maximum of each channel.
    """

    # A model keeps hundreds of MB of buffers between calls, which saves page faults. Only the last one
    # called may do so, or an ensemble would take several GB.
    _with_buffers: ClassVar[WeakSet["CompiledLayers"]] = WeakSet()
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, layers: nn.Module, in_channels: int, activation_maxima: Sequence[np.ndarray]) -> None:
        image = ops.parameter([-1, in_channels, -1, -1, -1], np.float32)
        # The last activation stays in float32: only the head reads it, which costs little.
        logits = layers(GraphTensor(image.output(0), iter(activation_maxima[:-1])))
        settings = {
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,  # Concurrent shards would all be pinned to the first cores.
        }
        self.model = CORE.compile_model(openvino.Model([logits.output], [image]), "CPU", settings)
        self.class_count = logits.shape[1]

    def __deepcopy__(self, memo: dict) -> Self:
        """Share the compiled model, which is immutable and cannot be copied."""
        return self

    def __call__(self, image: Tensor) -> Tensor:
        logits = image.new_empty(len(image), self.class_count, *image.shape[2:])
        with self._lock:
            for other in self._with_buffers - {self}:
                other.model.release_memory()
            self._with_buffers.clear()
            self._with_buffers.add(self)
            request = self.model.create_infer_request()
            request.set_output_tensor(openvino.Tensor(logits.numpy(), shared_memory=True))
            request.infer(image.contiguous().numpy(), share_inputs=True, share_outputs=True)
        return logits


@dataclass(frozen=True)
class GraphTensor:
    """A node's output, with the methods and torch functions that `OrganNet` uses.

    Attributes:
        output: the values, or their integer levels if there are `scales`.
        maxima: the activation maxima of the ELUs that have not run yet.
        scales: for each channel, the value of level 1.
    """

    output: openvino.Output
    maxima: Iterator[np.ndarray]
    scales: np.ndarray | None = None
    dtype = None

    @classmethod
    def __torch_function__(cls, function: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Self:
        return _CONVERTERS[function.__name__](*args, **kwargs or {})

    @property
    def shape(self) -> list[int]:
        """The size of each axis, or -1 if it is dynamic."""
        return [size.get_length() if size.is_static else -1 for size in self.output.get_partial_shape()]

    def dim(self) -> int:
        return len(self.shape)

    def to(self, dtype: None) -> Self:
        return self

    def sigmoid(self) -> Self:
        return self.with_node(ops.sigmoid(self.dequantize()))

    def __add__(self, other: Self) -> Self:
        return self.with_node(ops.add(self.dequantize(), other.dequantize()))

    def __mul__(self, other: Self) -> Self:
        return self.with_node(ops.multiply(self.dequantize(), other.dequantize()))

    def with_node(self, node: openvino.Node, scales: np.ndarray | None = None) -> Self:
        return replace(self, output=node.output(0), scales=scales)

    def expand_channels(self, values: np.ndarray) -> np.ndarray:
        """Reshape one value per channel, so that it broadcasts over this tensor."""
        return values.astype(np.float32).reshape(1, -1, 1, 1, 1)

    def dequantize(self) -> openvino.Output:
        if self.scales is None:
            return self.output
        return ops.multiply(self.output, self.expand_channels(self.scales)).output(0)


def _quantize(values: GraphTensor, step: np.ndarray, scales: np.ndarray) -> GraphTensor:
    """Round `values` to multiples of `step`, as levels that stand for multiples of `scales`."""
    levels = np.float32(MIN_LEVEL), np.float32(MAX_LEVEL)
    node = ops.fake_quantize(values.output, levels[0] * step, levels[1] * step, *levels, 256)
    return values.with_node(node, scales)


def _convert_elu(features: GraphTensor, alpha: float, inplace: bool) -> GraphTensor:
    features = features.with_node(ops.elu(features.dequantize(), alpha))
    if (maxima := next(features.maxima, None)) is None:
        return features
    # Many activations saturate at -alpha, and would share one rounding error unless that is a level.
    scales = alpha / np.clip(alpha * MAX_LEVEL // maxima.clip(1), 1, -MIN_LEVEL)
    return _quantize(features, features.expand_channels(scales), scales)


def _quantize_kernel(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the int8 levels of `kernel`, (out, in, *taps), and each output channel's step."""
    # Without VNNI, a CPU sums two adjacent channels' products in 16 bits, which must not saturate.
    pair_sums = np.add.reduceat(kernel, range(0, kernel.shape[1], 2), axis=1)
    magnitudes = np.abs(np.concatenate([kernel, pair_sums], axis=1))
    steps = magnitudes.max(tuple(range(1, kernel.ndim)), keepdims=True) / MAX_WEIGHT_LEVEL
    steps[steps == 0] = 1
    # Each tap's rounding error is carried to the next, so that the errors cancel on smooth features.
    running_sums = np.round((kernel / steps).reshape(*kernel.shape[:2], -1).cumsum(-1)).astype(np.int16)
    return np.diff(running_sums, prepend=np.int16(0)).astype(np.int8).reshape(kernel.shape), steps


def _convert_convolution(
    features: GraphTensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> GraphTensor:
    kernel = weight.detach().contiguous().numpy()
    if features.scales is None:
        kernel_node = ops.constant(kernel)
    else:
        # OpenVINO needs one scale for all input channels, so the kernel absorbs the channels' own.
        levels, steps = _quantize_kernel(kernel * features.expand_channels(features.scales))
        kernel_node = ops.multiply(ops.convert(ops.constant(levels), np.float32), steps)
    node = ops.convolution(features.output, kernel_node, stride, padding, padding, dilation)
    if bias is not None:
        node = ops.add(node, features.expand_channels(bias.detach().numpy()))
    return features.with_node(node)


def _convert_max_pool(features: GraphTensor, kernel_size: int, stride: int, **_: Any) -> GraphTensor:
    node = ops.max_pool(features.output, [stride] * 3, [1] * 3, [0] * 3, [0] * 3, [kernel_size] * 3)
    return features.with_node(node, features.scales)


def _convert_upsampling(features: GraphTensor, **_: Any) -> GraphTensor:
    factors, axes = np.full(3, 2, np.float32), np.arange(2, 5)
    upsampled = features.with_node(
        ops.interpolate(features.output, factors, "linear_onnx", "scales", axes=axes)
    )
    return (
        upsampled
        if features.scales is None
        else _quantize(upsampled, np.ones((), np.float32), features.scales)
    )


def _convert_concatenation(parts: Sequence[GraphTensor], dim: int) -> GraphTensor:
    if all(part.scales is not None for part in parts):
        scales = np.concatenate([part.scales for part in parts])
        return parts[0].with_node(ops.concat([part.output for part in parts], dim), scales)
    return parts[0].with_node(ops.concat([part.dequantize() for part in parts], dim))


_CONVERTERS: dict[str, Callable[..., Any]] = {
    "conv3d": _convert_convolution,
    "max_pool3d": _convert_max_pool,
    "elu": _convert_elu,
    "relu": lambda features: features.with_node(ops.relu(features.dequantize())),
    "interpolate": _convert_upsampling,
    "cat": _convert_concatenation,
}

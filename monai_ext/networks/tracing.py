"""Finding the output layer and the skip connections of any network, from one recorded forward pass."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Size, Tensor, nn
from torch.nn.modules.conv import _ConvNd

# Global pooling, as in squeeze-and-excitation, is not a resolution level.
MIN_SKIP_SIDE = 2


class LayerCall(NamedTuple):
    """One call of a layer. A shape is None unless the first argument, or the result, is a tensor."""

    name: str
    layer: nn.Module
    input_shape: Size | None
    output_shape: Size | None


@contextmanager
def hook_layers(network: nn.Module, names: Iterable[str], hook: Callable[..., None]) -> Iterator[None]:
    """Within the context, call `hook(name, layer, inputs, output)` after each of the named layers has run."""
    with ExitStack() as handles:
        for name in names:
            handles.enter_context(network.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield


@contextmanager
def record_calls(network: nn.Module) -> Iterator[list[LayerCall]]:
    """Yield a list that receives the calls of all layers of `network`, in the order in which they return."""
    calls: list[LayerCall] = []

    def record_call(name: str, layer: nn.Module, inputs: tuple, output: Any) -> None:
        values = (next(iter(inputs), None), output)
        calls.append(LayerCall(name, layer, *(v.shape if isinstance(v, Tensor) else None for v in values)))

    with hook_layers(network, dict(network.named_modules()), record_call):
        yield calls


def find_output_layer(calls: list[LayerCall], class_count: int) -> str | None:
    """Return the last convolution from features to classes. Any later one only refines the logits."""
    candidates = [
        (call.layer.in_channels != class_count, index, call.name)
        for index, call in enumerate(calls)
        if isinstance(call.layer, _ConvNd) and call.layer.out_channels == class_count
    ]
    return max(candidates)[-1] if candidates else None


def find_skip_layers(calls: list[LayerCall], image_shape: Size) -> list[str]:
    """Return the encoder's last layer at each resolution, the highest resolution first."""
    call_counts = Counter(call.name for call in calls)
    # The layers of an upsampling block may still run at the lower resolution.
    upsampling_prefixes = tuple(
        f"{call.name}."
        for call in calls
        if 0 < _get_stride(call.output_shape, image_shape) < _get_stride(call.input_shape, image_shape)
    )
    names_by_stride: dict[int, str] = {}
    is_decoding = False
    for call in calls:
        stride, max_stride = _get_stride(call.output_shape, image_shape), max(names_by_stride, default=1)
        if not stride or call_counts[call.name] > 1 or call.name.startswith(upsampling_prefixes):
            continue
        is_decoding = stride < max_stride or (is_decoding and stride == max_stride)
        if not is_decoding:
            names_by_stride[stride] = call.name
    return list(names_by_stride.values())


def _get_stride(shape: Size | None, image_shape: Size) -> int:
    """Return the factor by which channel-first features are smaller than the image, or 0 if they are not."""
    if shape is None or len(shape) != len(image_shape) or min(shape[2:]) < MIN_SKIP_SIDE:
        return 0
    stride = image_shape[2] // shape[2]
    return stride if [stride * side for side in shape[2:]] == list(image_shape[2:]) else 0

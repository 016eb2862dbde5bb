"""The network of all ten bundles."""

from collections.abc import Sequence

import torch
from monai.networks.layers import Conv
from torch import Tensor, nn

from monai_ext.errors import select_option
from monai_ext.networks.decoders import DECODERS, PlainDecoder
from monai_ext.networks.encoder import Encoder
from monai_ext.networks.metadata import ModelMetadata, SegmentationNetwork
from monai_ext.transforms.roi import parse_grid_size

HEAD_CHANNELS = {"boundary": 1, "contour": 2, "distance": 1}
# Low enough that the softmax and its gradient are exactly zero, and representable in float16.
SUPPRESSED_LOGIT = -10_000.0


class OrganNet(SegmentationNetwork):
    """An encoder, a decoder and named heads.

    `forward` maps (batch, in_channels, *spatial) to the organ logits, (batch, 1 + organs, *spatial), and runs
    no other branch. `forward_heads` returns the output of every head, for training.

    Args:
        organs: organ names, in the order of their label ids from 1.
        spatial_dims: 3, or 2 for axial slices.
        features: number of channels at each resolution level.
        decoder: "plain", "nested" or "attention".
        heads: auxiliary heads, of "boundary", "contour" and "distance".
        task_decoder: give the auxiliary heads a separate plain decoder (TSD).
        window: the Hounsfield values that are scaled to 0 and 1.
        grid: if specified, weights trained at another spatial size are rejected.
        locator_features: `features` of the localizer, a small 3D network in `locator`. None omits it.
        in_channels: number of input channels.
        trained_weights_only: reject a state dict that is not from a training run, even with `strict=False`.
    """

    def __init__(
        self,
        organs: Sequence[str],
        spatial_dims: int = 3,
        features: Sequence[int] = (16, 32, 64, 128, 256),
        decoder: str = "plain",
        heads: Sequence[str] = (),
        task_decoder: bool = False,
        window: Sequence[float] = (-125, 275),
        grid: int | Sequence[int] | None = None,
        locator_features: Sequence[int] | None = None,
        in_channels: int = 1,
        trained_weights_only: bool = False,
    ) -> None:
        task_decoder = bool(task_decoder and heads)
        branches = "".join(f" +{name}" for name in sorted(heads)) + (" +decoder" if task_decoder else "")
        metadata = ModelMetadata(
            list(organs),
            [float(value) for value in window],
            architecture=f"{spatial_dims}D {decoder} {list(features)}{branches}",
            grid=None if grid is None else parse_grid_size(grid, spatial_dims),
        )
        super().__init__(metadata, trained_weights_only)
        conv_type = Conv["conv", spatial_dims]
        self.spatial_dims = spatial_dims
        self.encoder = Encoder(spatial_dims, features, in_channels)
        self.decoder = select_option("decoder", decoder, DECODERS)(spatial_dims, features)
        self.organ_head = conv_type(features[0], len(organs) + 1, kernel_size=1)
        self.task_decoder = PlainDecoder(spatial_dims, features) if task_decoder else None
        self.heads = nn.ModuleDict(
            {
                name: conv_type(features[0], select_option("head", name, HEAD_CHANNELS), kernel_size=1)
                for name in heads
            }
        )
        if locator_features:
            self.locator = OrganNet(organs, 3, locator_features, window=window)

    def forward(self, image: Tensor) -> Tensor:
        return self.organ_head(self.decoder(self.encoder(image)))

    def forward_heads(self, image: Tensor, auxiliary: bool = True) -> dict[str, Tensor]:
        """Return the organ logits as "organs" and, if `auxiliary`, each head's output under its name."""
        skips = self.encoder(image)
        features = self.decoder(skips)
        outputs = {"organs": self.organ_head(features)}
        if auxiliary:
            features = self.task_decoder(skips) if self.task_decoder else features
            outputs |= {name: head(features) for name, head in self.heads.items()}
        return outputs

    @torch.no_grad()
    def set_trained_classes(self, is_trained: Sequence[bool]) -> None:
        """Suppress the untrained organs in the head's weights, and restore the bias of newly trained ones."""
        for label_id, trained in enumerate(is_trained, start=1):
            if not trained:
                self.organ_head.weight[label_id] = 0
                self.organ_head.bias[label_id] = SUPPRESSED_LOGIT
            elif self.organ_head.bias[label_id] == SUPPRESSED_LOGIT:
                self.organ_head.bias[label_id] = 0

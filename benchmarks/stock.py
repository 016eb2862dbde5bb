"""The baselines, as a MONAI user would write them: the "plain" network and the "stock" pipeline.

python -m benchmarks.stock SCANS MASKS WEIGHTS BBOX
"""

import json
import sys
from pathlib import Path

import torch
from monai import transforms
from monai.data import DataLoader, Dataset, decollate_batch
from torch import nn

from monai_ext.networks.organ_net import OrganNet
from monai_ext.organs import ORGANS
from monai_ext.zoo.catalog import CATALOG

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def build_plain_network(name: str) -> OrganNet:
    """Build the network of bundle `name` with torch's layers and memory format, and no localizer."""
    entry = CATALOG[name]
    network = OrganNet(
        ORGANS, entry.spatial_dims, decoder=entry.decoder, heads=entry.heads, task_decoder=entry.task_decoder
    )
    return network.to(DEVICE)


def main(scans: str, masks: str, weights: str, bbox: str, grid: int = 144) -> None:
    network = build_plain_network("unet_tsd").eval()
    nn.Module.load_state_dict(network, torch.load(weights), strict=False)
    start, stop = json.loads(bbox)
    preprocessing = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.SpatialCropd("image", roi_start=start, roi_end=stop),
            transforms.Orientationd("image", axcodes="RAS"),
            transforms.ScaleIntensityRanged("image", -125, 275, 0, 1, clip=True),
            transforms.Resized("image", (grid, grid, grid), mode="trilinear"),
        ]
    )
    postprocessing = transforms.Compose(
        [
            transforms.Activationsd("pred", softmax=True),
            transforms.Invertd("pred", preprocessing, "image", nearest_interp=False, device=DEVICE),
            transforms.AsDiscreted("pred", argmax=True),
            transforms.SaveImaged("pred", output_dir=masks, output_dtype="uint8", resample=False),
        ]
    )
    items = [{"image": path} for path in sorted(Path(scans).iterdir())]
    with torch.no_grad():
        for batch in DataLoader(Dataset(items, preprocessing)):
            batch["pred"] = network.forward_heads(batch["image"].to(DEVICE))["organs"]
            for case in decollate_batch(batch):
                postprocessing(case)


if __name__ == "__main__":
    main(*sys.argv[1:])

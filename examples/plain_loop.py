"""UNet with a boundary decoder in an ordinary MONAI loop, on a task of two channels and two classes."""

import numpy as np
import torch
from monai.data import DataLoader, Dataset, create_test_image_3d
from monai.inferers import sliding_window_inference
from monai.metrics import DiceHelper
from monai.transforms import Compose, RandFlipd
from monai.utils import set_determinism

from monai_ext.losses import MultiTaskLoss
from monai_ext.networks import OrganNet
from monai_ext.transforms import AddTargetsd


def make_toy_case() -> dict[str, np.ndarray]:
    image, label = create_test_image_3d(32, 32, 32, 6, rad_max=8, num_seg_classes=2, channel_dim=0)
    return {"image": np.concatenate([image, 1 - image]).astype(np.float32), "seg": label}


set_determinism(0)
transform = Compose([RandFlipd(["image", "seg"], prob=0.5), AddTargetsd("seg", heads=["boundary"])])
loader = DataLoader(Dataset([make_toy_case() for _ in range(8)], transform), batch_size=2, shuffle=True)
network = OrganNet(["dim", "bright"], features=(8, 16), heads=["boundary"], task_decoder=True, in_channels=2)
loss = MultiTaskLoss(head_weights={"boundary": 1.5}, label_key="seg")
optimizer = torch.optim.Adam(network.parameters(), 0.02)

for _ in range(8):
    for batch in loader:
        optimizer.zero_grad()
        loss(network.forward_heads(batch["image"]), batch)["loss"].backward()
        optimizer.step()

image, label = (torch.from_numpy(array)[None] for array in make_toy_case().values())
with torch.no_grad():
    logits = sliding_window_inference(image, (32, 32, 16), 1, network.eval())
dice = DiceHelper(include_background=False, apply_argmax=True, get_not_nans=False, reduction="mean")
print(f"Dice on an unseen case: {dice(logits, label).item():.2f}")

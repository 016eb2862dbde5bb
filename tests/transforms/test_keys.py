import torch
from monai.transforms import Compose

from monai_ext.organs import ORGANS
from monai_ext.transforms import CompactCased, RandCropResampled, ReadCased, WindowScand


def test_training_transforms_accept_custom_keys(phantom_dir):
    image, label = (str(phantom_dir / f"{kind}Ts/phantom005.nii.gz") for kind in ("images", "labels"))

    def load_crop(scan_key, label_key):
        transforms = [
            ReadCased(ORGANS, keys=[scan_key, label_key]),
            WindowScand((-125, 275)),
            CompactCased(ORGANS, keys=["image", label_key]),
            RandCropResampled(32, augment=False, keys=["image", label_key]),
        ]
        return Compose(transforms)({scan_key: image, label_key: label})

    default, custom = load_crop("image", "label"), load_crop("ct", "seg")
    assert default["label"].any() and torch.equal(custom["seg"], default["label"]) and "label" not in custom

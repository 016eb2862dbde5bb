"""Helpers that run the bundles' configs as users do, but in this process."""

import nibabel as nib
import numpy as np
from monai.bundle import create_workflow

from monai_ext.errors import plain_input_errors
from monai_ext.zoo.catalog import find_bundle

TINY = {"features": [4, 8], "grid": 32, "epochs": 1, "network_def#locator_features": [4, 8]}


def get_config_files(bundle, *configs):
    return [str(find_bundle(bundle) / "configs" / f"{config}.json") for config in configs]


def change_labels(path):
    """Erase the stomach, whose id is 7."""
    labels = nib.load(path)
    array = np.asarray(labels.dataobj)
    nib.save(nib.Nifti1Image(np.where(array == 7, 0, array).astype(np.uint8), labels.affine), path)


def run_config(bundle, *configs, **overrides):
    """Run e.g. ("unet", "train", "paper"), and return the workflow. An `InputError` is raised unwrapped."""
    with plain_input_errors():
        workflow = create_workflow(config_file=get_config_files(bundle, *configs), **overrides)
        workflow.run()
        workflow.finalize()
    return workflow

"""Miniature datasets of an asymmetric body of blocks, so that any flip, transposition or wrong id shows."""

import json
import locale

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from nibabel.orientations import axcodes2ornt, ornt_transform

from monai_ext.organs import PAPER_ORGANS

SHAPE = (24, 20, 12)
AFFINE = nib.affines.from_matvec(np.diag([2.0, 3.0, 5.0]), (-20, 10, -300))
BLOCKS = {
    "spleen": np.s_[2:5, 2:6, 8:11],
    "pancreas": np.s_[6:11, 12:14, 3:5],
    "left_kidney": np.s_[5:8, 3:6, 1:4],
    "gallbladder": np.s_[15:17, 15:17, 3:5],
    "esophagus": np.s_[11:12, 7:9, 9:12],
    "liver": np.s_[14:22, 3:12, 6:11],
    "stomach": np.s_[5:10, 13:17, 7:9],
    "duodenum": np.s_[13:15, 11:14, 1:3],
}
BTCV_IDS = (1, 11, 3, 4, 5, 6, 7, 0)
GIBSON_IDS = (1, 11, 3, 4, 5, 6, 7, 14)
MODEL_IDS = (1, 2, 3, 4, 5, 6, 7, 8)


def make_label_array(ids=MODEL_IDS):
    labels = np.zeros(SHAPE, np.uint8)
    for organ, label_id in zip(PAPER_ORGANS, ids, strict=True):
        labels[BLOCKS[organ]] = label_id
    return labels


def make_expected_labels(ids=MODEL_IDS, axes="RAS"):
    """Return labels with the model's ids, for the organs whose entry in `ids` is not 0."""
    return np.asarray(
        reorient_array(make_label_array([n * bool(i) for n, i in enumerate(ids, 1)]), axes).dataobj
    )


def make_scan_array(seed=0):
    noise = np.random.default_rng(seed).integers(-10, 10, SHAPE)
    return (np.where(make_label_array() > 0, 100, -100) + noise).astype(np.int16)


def reorient_array(array, axes):
    return nib.Nifti1Image(array, AFFINE).as_reoriented(
        ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(axes))
    )


def save_array(path, array, axes="RAS"):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(reorient_array(array, axes), path)
    return path


def save_pair(image, label, ids=MODEL_IDS, axes="RAS", seed=0):
    return {
        "image": str(save_array(image, make_scan_array(seed), axes)),
        "label": str(save_array(label, make_label_array(ids), axes)),
    }


def touch_files(directory, *names):
    """Create empty files, which suffice for discovery and splitting."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def save_dicom(directory):
    lps = reorient_array(make_scan_array(), "LPS")
    directory.mkdir(parents=True)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    previous_locale = locale.setlocale(locale.LC_ALL)
    for k in range(SHAPE[2]):
        image = sitk.GetImageFromArray(np.asarray(lps.dataobj)[:, :, k].T)
        image.SetSpacing((2.0, 3.0))
        position = nib.affines.apply_affine(lps.affine, (0, 0, k)) * (-1, -1, 1)
        tags = {
            "0008|0060": "CT",
            "0008|0008": "ORIGINAL\\PRIMARY\\AXIAL",
            "0008|0018": f"2.25.3.{k + 1}",
            "0020|000d": "2.25.1",
            "0020|000e": "2.25.2",
            "0020|0032": "\\".join(map(str, position)),
            "0020|0037": "1\\0\\0\\0\\1\\0",
        }
        for tag, value in tags.items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(directory / f"1-{SHAPE[2] - k:03d}.dcm"))
        writer.Execute(image)
    # The writer sets it to C, which would leave later tests with ASCII as their default encoding.
    locale.setlocale(locale.LC_ALL, previous_locale)


def write_dataset_json(directory, **description):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "dataset.json").write_text(json.dumps(description))
    return directory / "dataset.json"


def write_decathlon(directory, names=("a", "b"), ids=MODEL_IDS, **description):
    training = [{"image": f"./imagesTr/{n}.nii.gz", "label": f"./labelsTr/{n}.nii.gz"} for n in names]
    for seed, entry in enumerate(training):
        save_pair(directory / entry["image"], directory / entry["label"], ids, seed=seed)
    labels = {"0": "background"} | {str(n): organ for organ, n in zip(PAPER_ORGANS, ids, strict=True) if n}
    write_dataset_json(directory, **({"labels": labels, "training": training} | description))
    return training


def list_items(dataset):
    return sorted([*dataset.training, *dataset.validation, *dataset.test], key=lambda item: item["name"])


def get_split_sizes(dataset):
    return len(dataset.training), len(dataset.validation), len(dataset.test)

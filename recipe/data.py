"""The training set, in TotalSegmentator's layout: an organ without a mask file is not annotated."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np

from monai_ext.io.files import get_case_name
from monai_ext.organs import ORGANS

SOURCE_DIRECTORIES = ("btcv", "btcv_14", "more", "tcia")
# The BTCV cases in which OBELISK's duodenum was wrong, and was left out.
WITHOUT_DUODENUM = ("img0005", "img0006", "img0009", "img0023")
# A very large liver tumor and a distended gallbladder each make several organs' pseudo-labels wrong.
EXCLUDED_PATIENTS = ("hcc_009", "hcc_011")
# This patient appears to have surgical clips there, which the network segments as a gallbladder.
WITHOUT_GALLBLADDER = "hcc_005"
# Pseudo-labels of these are too small, so only people's labels of them are trained on.
NEVER_PSEUDO_LABELED = ("right_adrenal_gland", "left_adrenal_gland")


class Case(NamedTuple):
    """A source scan.

    Attributes:
        scan: path of the CT.
        label: path of its label map in the ids of `ORGANS`, if it has one.
        unlabeled_organs: the organs that the label map does not annotate.
    """

    scan: Path
    label: Path | None
    unlabeled_organs: tuple[str, ...]

    @property
    def name(self) -> str:
        return get_case_name(self.scan)

    @property
    def is_btcv(self) -> bool:
        return self.name.startswith(("img", "btcv_"))


def list_cases(data_dir: Path) -> Iterator[Case]:
    """List the training scans under `data_dir`. BTCV's test scans are not among them."""
    unlabeled: tuple[str, ...]
    for scan in sorted(data_dir.glob("btcv/imagesTr/*.nii.gz")):
        unlabeled = ("duodenum",) if scan.name.startswith(WITHOUT_DUODENUM) else ()
        yield Case(scan, data_dir / "btcv_14" / scan.name.replace("img", "label"), unlabeled)
    for scan in sorted(data_dir.glob("more/images/*.nii.gz")):
        is_btcv = scan.name.startswith("btcv_")
        unlabeled = ("duodenum",) if is_btcv else tuple(organ for organ in ORGANS if organ != "pancreas")
        yield Case(scan, data_dir / "more" / "labels" / scan.name, unlabeled)
    for scan in sorted(data_dir.glob("tcia/images/*.nii.gz")):
        if not scan.name.startswith(EXCLUDED_PATIENTS):
            yield Case(scan, None, tuple(ORGANS))


def write_case(case: Case, label_map: np.ndarray, affine: np.ndarray, dataset_dir: Path) -> None:
    """Write the scan and one mask for each organ that `label_map` annotates."""
    (mask_dir := dataset_dir / case.name / "segmentations").mkdir(parents=True)
    shutil.copyfile(case.scan, mask_dir.parent / "ct.nii.gz")
    for label_id, organ in enumerate(ORGANS, start=1):
        if organ not in case.unlabeled_organs or organ not in NEVER_PSEUDO_LABELED:
            mask = nib.Nifti1Image((label_map == label_id).view(np.uint8), affine)
            nib.save(mask, mask_dir / f"{organ}.nii.gz")

import os
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from monai_ext.errors import InputError
from monai_ext.io.itk_images import write_nrrd
from monai_ext.io.labels import read_label_map
from monai_ext.io.masks import read_mask_organs, write_mask
from monai_ext.io.scans import read_scan
from monai_ext.io.volume import Volume
from tests.io.builders import AFFINE, make_ct_values, make_organ_labels, save_dicom, save_nifti, zip_directory

NRRD_HEADER = (
    b"NRRD0005\ntype: short\ndimension: 3\nsizes: 40 34 9\nendian: little\nencoding: raw\nspace: LPS\n"
    b"space directions: (1,0,0) (0,2,0) (0,0,3)\n"
)
METAIMAGE_HEADER = (
    b"NDims = 3\nDimSize = 40 34 9\nTransformMatrix = 1 0 0 0 1 0 0 0 1\nElementType = MET_SHORT\n"
)


@pytest.fixture(params=[os.fsdecode(b"M\xfcller"), "Müller_肝"], ids=["latin1", "utf8"])
def stem(request, tmp_path):
    """A path without a suffix, whose name and directory are both non-ASCII."""
    (tmp_path / request.param).mkdir()
    return tmp_path / request.param / request.param


@pytest.fixture(params=["symlink", "copy"])
def alias_method(request, monkeypatch):
    def deny_symlink(*args):
        raise PermissionError

    if request.param == "copy":
        monkeypatch.setattr(Path, "symlink_to", deny_symlink)


@pytest.mark.parametrize(
    ("suffix", "header"),
    [(".nrrd", NRRD_HEADER + b"\n"), (".mha", METAIMAGE_HEADER + b"ElementDataFile = LOCAL\n")],
    ids=["nrrd", "mha"],
)
def test_read_scan_reads_attached_itk_header(stem, alias_method, suffix, header):
    path = stem.with_suffix(suffix)
    path.write_bytes(header + make_ct_values().tobytes("F"))
    np.testing.assert_array_equal(read_scan(path).array, make_ct_values())
    assert list(stem.parent.iterdir()) == [path]


@pytest.mark.parametrize("layout", ["single", "list", "pattern"])
@pytest.mark.parametrize(
    ("suffix", "header"),
    [(".nhdr", NRRD_HEADER + b"data file: "), (".mhd", METAIMAGE_HEADER + b"ElementDataFile = ")],
    ids=["nhdr", "mhd"],
)
def test_read_scan_reads_detached_itk_header(stem, alias_method, suffix, header, layout):
    values, prefix, path = make_ct_values(), os.fsencode(stem.name), stem.with_suffix(suffix)
    names = [prefix + b"%02d.raw" % (index + 1) for index in range(1 if layout == "single" else 9)]
    for name, part in zip(names, np.dsplit(values, len(names)), strict=True):
        stem.with_name(os.fsdecode(name)).write_bytes(part.tobytes("F"))
    fields = {
        "single": names[0],
        "list": b"\n".join([b"LIST", *names]),
        "pattern": prefix + b"%02d.raw 1 9 1",
    }
    path.write_bytes(header + fields[layout] + b"\n")
    np.testing.assert_array_equal(read_scan(path).array, values)
    stem.with_name(os.fsdecode(names[0])).unlink()
    with pytest.raises(InputError, match="truncated"):
        read_scan(path)


def test_read_scan_reads_nifti_and_dicom(stem):
    save_dicom(stem, prefix=stem.name)
    nib.Nifti1Pair(make_ct_values(), AFFINE).to_filename(stem.with_suffix(".hdr"))
    save_dicom(stem.parent / "series")
    archive = zip_directory(stem.parent / "series", stem.with_suffix(".zip"))
    for path in (stem, stem.with_suffix(".hdr"), archive, save_nifti(stem.with_suffix(".nii.gz"))):
        np.testing.assert_array_equal(read_scan(path).array, make_ct_values())


def test_write_mask_and_write_nrrd_round_trip(stem):
    labels = make_organ_labels()
    write_mask(Volume(labels, AFFINE), stem.with_suffix(".nii.gz"), ["liver"])
    write_nrrd(sitk.GetImageFromArray(labels.T), stem.with_suffix(".nrrd"))
    assert read_mask_organs(stem.with_suffix(".nii.gz")) == ["liver"]
    for suffix in (".nii.gz", ".nrrd"):
        np.testing.assert_array_equal(read_label_map(stem.with_suffix(suffix)).array, labels)

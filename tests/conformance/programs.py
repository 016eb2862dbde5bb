"""Wrappers for dciodvfy, dcmqi and plastimatch."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk

PROGRAMS = ("dciodvfy", "plastimatch", "segimage2itkimage")
needs_programs = pytest.mark.skipif(
    not all(map(shutil.which, PROGRAMS)), reason="needs other DICOM software: make test-conformance"
)


def run_program(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout + process.stderr


def list_dciodvfy_errors(path):
    report = subprocess.run(["dciodvfy", str(path)], capture_output=True, text=True, errors="replace").stderr
    lines = report.splitlines()
    assert {"Segmentation", "RTStructureSet"} & set(lines), report
    return [line for line in lines if line.startswith(("Error", "Abort"))]


def read_voxel_centers(path, value=None):
    """Read the RAS centers of the voxels that equal `value`, or of all nonzero voxels."""
    image = sitk.ReadImage(str(path))
    voxels = sitk.GetArrayFromImage(image).T
    indices = np.argwhere(voxels if value is None else voxels == value)
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return (indices @ axes.T + image.GetOrigin()) * [-1, -1, 1]


def read_with_dcmqi(seg, directory):
    """Read each segment's voxel centers, by segment label."""
    directory.mkdir()
    run_program(
        "segimage2itkimage", "--inputDICOM", seg, "--outputDirectory", directory, "--outputType", "nrrd"
    )
    described = json.loads((directory / "meta.json").read_text())["segmentAttributes"]
    return {
        segment["SegmentLabel"]: read_voxel_centers(directory / f"{segment['labelID']}.nrrd")
        for group in described
        for segment in group
    }


def read_with_plastimatch(structures, grid, directory):
    """Read each structure's voxel centers on the grid of an image file."""
    options = ("--output-prefix", directory, "--prefix-format", "nrrd", "--fixed", grid)
    run_program("plastimatch", "convert", "--input", structures, *options)
    return {path.stem: read_voxel_centers(path) for path in directory.iterdir()}


def write_with_dcmqi(labels, names, series, path, *options):
    """Write a SEG whose segments have the codes of `names`, each a label and a SNOMED concept."""

    def build_code(value, meaning):
        return {"CodeValue": value, "CodingSchemeDesignator": "SCT", "CodeMeaning": meaning}

    segments = [
        {
            "labelID": number,
            "SegmentLabel": label,
            "SegmentAlgorithmType": "MANUAL",
            "SegmentedPropertyCategoryCodeSequence": build_code("123037004", "Anatomical Structure"),
            "SegmentedPropertyTypeCodeSequence": build_code(*organ),
        }
        | ({"SegmentedPropertyTypeModifierCodeSequence": build_code(*side[0])} if side else {})
        for number, (label, organ, *side) in names.items()
    ]
    series_attributes = {"SeriesDescription": "Organs", "SeriesNumber": "300", "InstanceNumber": "1"}
    description = labels.with_name("description.json")
    description.write_text(
        json.dumps(series_attributes | {"ContentCreatorName": "A^B", "segmentAttributes": [segments]})
    )
    inputs = ("--inputImageList", labels, "--inputDICOMDirectory", series, "--inputMetadata", description)
    run_program("itkimage2segimage", *inputs, "--outputDICOM", path, *options)


def write_with_plastimatch(labels, names, series, directory):
    masks = labels.with_name("masks")
    masks.mkdir()
    for number, name in names.items():
        sitk.WriteImage(sitk.ReadImage(str(labels)) == number, str(masks / f"{name}.nrrd"))
    run_program(
        "plastimatch",
        "convert",
        "--input-prefix",
        masks,
        "--referenced-ct",
        series,
        "--output-dicom",
        directory,
    )

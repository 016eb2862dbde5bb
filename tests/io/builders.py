"""Build a small asymmetric phantom with anisotropic spacing, and save it in each input format."""

import io
import zipfile

import nibabel as nib
import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

SHAPE, LONG_SHAPE = (40, 34, 9), (40, 34, 24)
AFFINE = np.array([[-0.75, 0, 0, 14], [0, -1.25, 0, 31], [0, 0, 2.5, -90], [0, 0, 0, 1]])
LPS = np.diag([-1.0, -1, 1, 1])
PATIENT = "Secret^Name"


def make_ct_values(seed=0, shape=SHAPE):
    """Return noisy soft tissue in air, with an off-center bone."""
    values = np.full(shape, -1000, np.int16)
    values[4:-8, 3:-5] = 40
    values[6:10, 5:12, 1:4] = 700
    return values + np.random.default_rng(seed).integers(-20, 20, shape, dtype=np.int16)


def make_organ_labels():
    """Return labels where 1 has a hole, 2 is absent, and 3 touches the border and has an isolated voxel."""
    labels = np.zeros(SHAPE, np.uint8)
    labels[5:20, 4:14, 1:5] = 1
    labels[9:12, 7:9, 2] = 0
    labels[30:, 25:, 6:] = 3
    labels[22, 20, 3] = 3
    return labels


def save_nifti(path, values=None, affine=AFFINE, **fields):
    values = make_ct_values() if values is None else values
    image = nib.Nifti1Image(values, affine, dtype=values.dtype)
    image.set_qform(affine, 1)
    image.header.set_data_offset(352)
    image.header.set_slope_inter(1, 0)
    for field, value in fields.items():
        image.header[field] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    # nibabel.save would fix the invalid header fields that tests request.
    with nib.openers.Opener(str(path), "wb") as file:
        file.write(image.header.binaryblock + bytes(4) + values.tobytes("F"))
    return path


def make_dataset(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset


def make_dicom_slices(values=None, affine=AFFINE, **tags):
    """Return one dataset per slice of `values`, whose (column, row, slice) indices `affine` maps to RAS."""
    values = make_ct_values() if values is None else values
    lps = LPS @ affine
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    shared = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientName": PATIENT,
        "PatientID": "Secret42",
        "SeriesDescription": "Secret scan",
        "SeriesNumber": 2,
        **{
            f"{name}UID": uid.generate_uid()
            for name in ("StudyInstance", "SeriesInstance", "FrameOfReference")
        },
        "ImageOrientationPatient": (lps[:3, :2] / spacing).T.ravel().round(7).tolist(),
        "PixelSpacing": spacing[::-1].round(7).tolist(),
        "SliceThickness": 7,
        "Rows": values.shape[1],
        "Columns": values.shape[0],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": int(values.dtype.kind == "i"),
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
        **tags,
    }
    slices = []
    for k in range(values.shape[2]):
        position = (lps @ [0, 0, k, 1])[:3].round(5).tolist()
        dataset = make_dataset(**shared, SOPInstanceUID=uid.generate_uid(), ImagePositionPatient=position)
        dataset.add_new("PixelData", "OW", values[:, :, k].T.tobytes())
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        slices.append(dataset)
    return slices


def make_phase(seed, affine=AFFINE, **tags):
    """Return 24 slices whose study, series and frame of reference UIDs are the same in every call."""
    uids = {"StudyInstanceUID": "2.25.1", "SeriesInstanceUID": "2.25.2", "FrameOfReferenceUID": "2.25.3"}
    return make_dicom_slices(make_ct_values(seed, LONG_SHAPE), affine, **uids | tags)


def number_slices(slices):
    for number, dataset in enumerate(slices, 1):
        dataset.InstanceNumber = number
    return slices


def save_slicer(path, layers, segments, affine=AFFINE):
    """Save a .seg.nrrd as 3D Slicer does. Each of `segments` has fields such as Name and LabelValue."""
    layered = len(layers) > 1
    array = np.stack(layers) if layered else layers[0]
    *axes, origin = (f"({x},{y},{z})" for x, y, z in (LPS @ affine)[:3].T)
    lines = [
        *("NRRD0004", "type: unsigned char", f"dimension: {array.ndim}", "space: left-posterior-superior"),
        f"sizes: {' '.join(map(str, array.shape))}",
        f"space directions: {'none ' * layered}{' '.join(axes)}",
        *(f"kinds: {'list ' * layered}domain domain domain", "encoding: raw", f"space origin: {origin}"),
        *(f"Segment{n}_{key}:={value}" for n, fields in enumerate(segments) for key, value in fields.items()),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([*lines, "", ""]).encode() + array.astype(np.uint8).tobytes("F"))
    return path


def convert_to_enhanced(slices):
    """Combine `slices` into one Enhanced CT dataset, modifying the first in place."""
    enhanced = slices[0]
    enhanced.SharedFunctionalGroupsSequence = [
        make_dataset(
            PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=enhanced.ImageOrientationPatient)],
            PixelMeasuresSequence=[make_dataset(PixelSpacing=enhanced.PixelSpacing, SliceThickness=7)],
        )
    ]
    enhanced.PerFrameFunctionalGroupsSequence = [
        make_dataset(
            PlanePositionSequence=[make_dataset(ImagePositionPatient=dataset.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                make_dataset(RescaleSlope=dataset.RescaleSlope, RescaleIntercept=dataset.RescaleIntercept)
            ],
        )
        for dataset in slices
    ]
    enhanced.PixelData = b"".join(dataset.PixelData for dataset in slices)
    enhanced.SOPClassUID, enhanced.NumberOfFrames = uid.EnhancedCTImageStorage, len(slices)
    del enhanced.ImagePositionPatient, enhanced.ImageOrientationPatient, enhanced.PixelSpacing
    del enhanced.RescaleSlope, enhanced.RescaleIntercept
    return [enhanced]


def encode_slices(slices, syntax):
    for dataset in slices:
        if syntax == uid.JPEG2000Lossless:
            stream = io.BytesIO()
            Image.fromarray(dataset.pixel_array).save(stream, "JPEG2000", no_jp2=True)
            dataset.add_new("PixelData", "OB", encapsulate([stream.getvalue()]))
        elif syntax.is_compressed:
            dataset.compress(syntax)
        dataset.file_meta.TransferSyntaxUID = syntax
    return slices


def save_dicom(directory, slices=None, prefix="IM"):
    """Save `slices` under shuffled names without extensions."""
    slices = make_dicom_slices() if slices is None else slices
    directory.mkdir(parents=True, exist_ok=True)
    suffixes = np.random.default_rng(1).permutation(len(slices))
    files = [directory / f"{prefix}{name}" for name in suffixes]
    for dataset, file in zip(slices, files, strict=True):
        dataset.save_as(file, enforce_file_format=True)
    return files


def zip_directory(directory, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in directory.rglob("*"):
            archive.write(file, file.relative_to(directory))
    return path


def make_tilted_affine(degrees=15):
    """Return the sheared affine of a series with gantry tilt."""
    affine, angle = AFFINE.copy(), np.radians(degrees)
    affine[:3, 1] = 1.25 * np.array([0, -np.cos(angle), np.sin(angle)])
    return affine


def list_orientations():
    """Return the 48 axis orders and directions as nibabel orientation arrays."""
    orders = [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]
    return [
        np.column_stack([order, 1 - 2 * np.array(flips)]) for order in orders for flips in np.ndindex(2, 2, 2)
    ]

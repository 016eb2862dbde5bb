"""Compare decoded pixel data with the encoder's input and with ITK's decoders."""

from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.encaps import encapsulate

from monai_ext.errors import InputError
from monai_ext.io.dicom.reader import read_dicom
from tests.io.builders import (
    convert_to_enhanced,
    encode_slices,
    make_ct_values,
    make_dicom_slices,
    save_dicom,
)

ODD_SHAPE = (41, 35, 3)


def make_jpeg_lossless_encoder(predictor):
    return lambda plane, bits: imagecodecs.jpeg8_encode(
        plane.view(np.uint16) & (1 << bits) - 1, lossless=True, predictor=predictor, bitspersample=bits
    )


def encode_jpeg_2000(plane, bits):
    return imagecodecs.jpeg2k_encode(plane, 0, codecformat="j2k", bitspersample=bits, reversible=True)


def encode_unsigned_jpeg_2000(plane, bits):
    return encode_jpeg_2000(plane.view(np.uint16) & (1 << bits) - 1, bits)


ENCODERS = {
    "jpeg_lossless_1": (uid.JPEGLosslessSV1, make_jpeg_lossless_encoder(1)),
    "jpeg_lossless_6": (uid.JPEGLossless, make_jpeg_lossless_encoder(6)),
    "jpeg_2000": (uid.JPEG2000Lossless, encode_jpeg_2000),
    "unsigned_jpeg_2000": (uid.JPEG2000Lossless, encode_unsigned_jpeg_2000),
}


def compress_slices(slices, codec, precision, fragments=1):
    syntax, encode = ENCODERS[codec]
    for dataset in slices:
        planes = np.frombuffer(dataset.PixelData, np.int16 if dataset.PixelRepresentation else np.uint16)
        frames = [encode(plane, precision) for plane in planes.reshape(-1, dataset.Rows, dataset.Columns)]
        dataset.add_new("PixelData", "OB", encapsulate(frames, fragments, has_bot=False))
        dataset.file_meta.TransferSyntaxUID = syntax
    return slices


@pytest.mark.parametrize("codec", ENCODERS)
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("multi_frame", [False, True])
def test_read_dicom_decodes_lossless_codec(tmp_path, codec, signed, bits, multi_frame):
    values = make_ct_values(shape=ODD_SHAPE)
    stored, intercept = (values, 0) if signed else ((values + 1024).astype(np.uint16), -1024)
    slices = make_dicom_slices(stored, BitsStored=bits, HighBit=bits - 1, RescaleIntercept=intercept)
    save_dicom(
        tmp_path,
        compress_slices(convert_to_enhanced(slices) if multi_frame else slices, codec, bits, fragments=2),
    )
    np.testing.assert_array_equal(read_dicom(tmp_path, None).array, values)


@pytest.mark.parametrize(
    ("codec", "bits_stored", "precision"), [("jpeg_lossless_1", 16, 12), ("jpeg_2000", 10, 16)]
)
def test_read_dicom_prefers_codestream_precision_to_bits_stored(tmp_path, codec, bits_stored, precision):
    save_dicom(tmp_path, compress_slices(make_dicom_slices(BitsStored=bits_stored), codec, precision))
    np.testing.assert_array_equal(read_dicom(tmp_path, None).array, make_ct_values())


def test_read_dicom_decodes_big_endian(tmp_path):
    slices = make_dicom_slices(make_ct_values().byteswap(), BitsStored=12, HighBit=11)
    for dataset in slices:
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    save_dicom(tmp_path, slices)
    np.testing.assert_array_equal(read_dicom(tmp_path, None).array, make_ct_values())


@pytest.mark.parametrize(
    "name",
    [
        *("693_J2KI", "J2K_pixelrep_mismatch", "JPEG2000", "JPGExtended", "JPEGLSNearLossless_08"),
        *("JPEGLSNearLossless_16", "MR_small_RLE", "rtdose_rle_1frame"),
    ],
)
def test_read_dicom_matches_itk_on_pydicom_samples(tmp_path, name):
    sample = pydicom.dcmread(Path(pydicom.__file__).parent / f"data/test_files/{name}.dcm")
    tags = {
        key: sample[key].value for key in ("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")
    }
    slices = make_dicom_slices(np.zeros((sample.Columns, sample.Rows, 2), np.int16), **tags)
    for dataset in slices:
        dataset.add_new("PixelData", "OB", sample.PixelData)
        dataset.file_meta.TransferSyntaxUID = sample.file_meta.TransferSyntaxUID
    file, _ = save_dicom(tmp_path, slices)
    expected = sitk.GetArrayFromImage(sitk.ReadImage(str(file)))[0]
    np.testing.assert_array_equal(read_dicom(tmp_path, None).array[:, :, 0].T, expected)


@pytest.mark.parametrize(
    "syntax", [uid.JPEG2000Lossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.RLELossless]
)
@pytest.mark.parametrize("data", [bytes(range(200)), b"\0\0"])
def test_read_dicom_rejects_corrupt_pixel_data(tmp_path, syntax, data):
    slices = make_dicom_slices()
    slices[4].add_new("PixelData", "OB", encapsulate([data]))
    slices[4].file_meta.TransferSyntaxUID = syntax
    files = save_dicom(tmp_path, slices)
    with pytest.raises(InputError, match=f"{files[4].name}: the pixel data .* cannot be decoded"):
        read_dicom(tmp_path, None)


@pytest.mark.parametrize("codec", ["jpeg_lossless_1", "jpeg_2000"])
@pytest.mark.parametrize("truncated_byte_count", [4, 300])
def test_read_dicom_rejects_truncated_compressed_file(tmp_path, codec, truncated_byte_count):
    file = save_dicom(tmp_path, compress_slices(make_dicom_slices(), codec, 16))[4]
    file.write_bytes(file.read_bytes()[: -8 - truncated_byte_count])
    with pytest.raises(InputError, match=f"{file.name}: this DICOM file is truncated"):
        read_dicom(tmp_path, None)


def test_read_dicom_survives_corrupt_fragment_and_rle_offsets(tmp_path):
    values = make_ct_values(shape=ODD_SHAPE)
    file = save_dicom(tmp_path, encode_slices(make_dicom_slices(values), uid.RLELossless))[0]
    content, rejected_count = file.read_bytes(), 0
    start = content.index(b"\xe0\x7f\x10\x00") + 12
    for offset in range(start, start + 32):  # the offset table, an item's tag and length, and the RLE header
        file.write_bytes(content[:offset] + b"\x7f" + content[offset + 1 :])
        try:
            assert read_dicom(tmp_path, None).array.shape == values.shape
        except InputError as error:
            rejected_count += file.name in str(error)
    assert rejected_count > 20

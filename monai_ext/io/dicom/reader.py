"""Decode the pixel data of a DICOM series into a volume in Hounsfield units."""

import io
import os
import struct
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pydicom
from pydicom import encaps, uid
from pydicom.fileutil import read_undefined_length_value
from pydicom.tag import SequenceDelimiterTag

from monai_ext.background import limit_to_cpu_quota
from monai_ext.errors import InputError
from monai_ext.io.dicom.geometry import SliceStack, stack_frames
from monai_ext.io.dicom.headers import Frame, PixelEncoding
from monai_ext.io.dicom.series import build_damaged_file_error, select_series
from monai_ext.io.files import FileStore
from monai_ext.io.hounsfield import store_slab
from monai_ext.io.volume import Volume

type EncodedFrame = bytes | memoryview

MAX_DECODER_THREADS = 8
MAX_PENDING_FRAMES = 32
GE_PRIVATE_SYNTAX = "1.2.840.113619.5.2"  # little-endian header, big-endian pixel data
BIG_ENDIAN_SYNTAXES = (uid.ExplicitVRBigEndian, GE_PRIVATE_SYNTAX)
NATIVE_SYNTAXES = (
    *(uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian),
    *BIG_ENDIAN_SYNTAXES,
)
# The name of the imagecodecs decoder for each compressed transfer syntax.
JPEG, JPEG_LS, JPEG_2000, RLE = "jpeg_decode", "jpegls_decode", "jpeg2k_decode", "packbits_decode"
CODECS = {
    **{f"1.2.840.10008.1.2.4.{n}": JPEG for n in (50, 51, 53, 55, 57, 70)},
    **{f"1.2.840.10008.1.2.4.{n}": JPEG_LS for n in (80, 81)},
    **{f"1.2.840.10008.1.2.4.{n}": JPEG_2000 for n in (90, 91, 92, 93, 201, 202, 203)},
    uid.RLELossless: RLE,
}
JPEG_START_OF_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def read_dicom(path: Path, series: str | None) -> Volume:
    """Read one CT series from a directory, a zip or a multi-frame file, indexed (column, row, slice)."""
    with FileStore(path) as store, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        all_frames = select_series(store, series).frames
        _check_rescale_attributes(all_frames)
        stack = stack_frames(all_frames, path)
        planes = _decode_frames(store, [frame for frames in stack.slices for frame in frames])
        array = np.empty((*stack.shape[:2], len(stack.slices)), np.int16, order="F")
        for index, (frame, *duplicates) in enumerate(stack.slices):
            plane = next(planes)
            for duplicate in duplicates:
                if not np.array_equal(plane, next(planes)):
                    raise InputError(
                        f"{path}: {frame.pixels.file.name} and {duplicate.pixels.file.name} contain "
                        f"different images at the same position (z = {frame.position[2]:g} mm).\n"
                        "Keep one acquisition or phase in the directory."
                    )
            array = store_slab(array, np.s_[:, :, index : index + 1], plane.T[:, :, None])
    return Volume(array if stack.is_uniform else _interpolate_slices(array, stack), stack.affine)


def _check_rescale_attributes(frames: list[Frame]) -> None:
    """Raise `InputError` if a frame lacks a rescale attribute whose default the other frames contradict."""
    for keyword, default, values in (
        ("RescaleSlope", 1, [frame.slope for frame in frames]),
        ("RescaleIntercept", 0, [frame.intercept for frame in frames]),
    ):
        if None in values and (specified := [value for value in values if value not in (None, default)]):
            raise InputError(
                f"{frames[values.index(None)].pixels.file}: {keyword} is missing in {values.count(None)} of "
                f"{len(frames)} slices, including this one, but is {specified[0]:g} in others, so their "
                "Hounsfield units are unknown. Export the series again."
            )


def _interpolate_slices(array: np.ndarray, stack: SliceStack) -> np.ndarray:
    """Resample linearly to the uniform grid. Planes that coincide with a source slice keep its values."""
    output = np.empty(stack.shape, array.dtype, order="F")
    source_indices = np.interp(np.arange(stack.shape[2]), stack.grid_indices, np.arange(array.shape[2]))
    for index, source_index in enumerate(source_indices.round(3)):
        lower, upper, weight = int(source_index), int(np.ceil(source_index)), np.float32(source_index % 1)
        plane = array[:, :, lower] * (1 - weight) + array[:, :, upper] * weight
        output[:, :, index] = plane if array.dtype.kind == "f" else np.rint(plane)
    return output


def _decode_frames(store: FileStore, frames: list[Frame]) -> Iterator[np.ndarray]:
    """Yield each frame in Hounsfield units. Each file is read once and freed after its last frame."""
    last_indices = {frame.pixels: index for index, frame in enumerate(frames)}
    encoded_frames: dict[PixelEncoding, list[EncodedFrame]] = {}
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(limit_to_cpu_quota(min(MAX_DECODER_THREADS, os.cpu_count() or 1))) as executor:
        for index, frame in enumerate(frames):
            if frame.pixels not in encoded_frames:
                encoded_frames[frame.pixels] = _read_encoded_frames(store, frame.pixels)
            pending.append(executor.submit(_decode_frame, encoded_frames[frame.pixels][frame.index], frame))
            if last_indices[frame.pixels] == index:
                del encoded_frames[frame.pixels]
            if len(pending) > MAX_PENDING_FRAMES:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _read_encoded_frames(store: FileStore, pixels: PixelEncoding) -> list[EncodedFrame]:
    if pixels.bits_allocated not in (8, 16, 32):
        raise build_damaged_file_error(pixels.file)
    is_compressed = pixels.transfer_syntax in CODECS
    if not is_compressed and pixels.transfer_syntax not in NATIVE_SYNTAXES:
        raise _build_decoding_error(pixels)
    frame_size = pixels.rows * pixels.columns * pixels.bits_allocated // 8
    with store.open(pixels.file) as stream:
        if pixels.offset is None:
            data = pydicom.dcmread(stream, force=True, specific_tags=["PixelData"]).get("PixelData") or b""
        else:
            stream.seek(pixels.offset)
            data = stream.read(-1 if is_compressed else frame_size * pixels.frame_count)
    if is_compressed:
        return _split_encapsulated_frames(data, pixels)
    if len(data) < frame_size * pixels.frame_count:
        raise build_damaged_file_error(pixels.file)
    return [memoryview(data)[n * frame_size : (n + 1) * frame_size] for n in range(pixels.frame_count)]


def _split_encapsulated_frames(data: bytes, pixels: PixelEncoding) -> list[EncodedFrame]:
    try:
        # Require the delimiter, which a truncated file lacks: some decoders pad a truncated image silently.
        fragments = read_undefined_length_value(io.BytesIO(data), True, SequenceDelimiterTag) or b""
        if hasattr(encaps, "generate_frames"):
            frames = list(encaps.generate_frames(fragments, number_of_frames=pixels.frame_count))
        else:  # pydicom 2, which MONAI Label requires
            frames = list(encaps.generate_pixel_data_frame(fragments, pixels.frame_count))
    except (EOFError, ValueError, OSError, struct.error) as error:
        raise build_damaged_file_error(pixels.file) from error
    if len(frames) < pixels.frame_count:
        raise build_damaged_file_error(pixels.file)
    return [*frames]


def _decode_frame(data: EncodedFrame, frame: Frame) -> np.ndarray:
    """Decode one frame and apply its rescale slope and intercept. The result is indexed (row, column)."""
    pixels = frame.pixels
    byte_order = ">" if pixels.transfer_syntax in BIG_ENDIAN_SYNTAXES else "<"
    dtype = np.dtype(f"{byte_order}{'i' if pixels.signed else 'u'}{pixels.bits_allocated // 8}")
    is_compressed = pixels.transfer_syntax in CODECS
    values = _decompress_frame(data, pixels, dtype) if is_compressed else np.frombuffer(data, dtype)
    if values.size != pixels.rows * pixels.columns:
        raise _build_decoding_error(pixels)
    unused_bits = pixels.bits_allocated - _get_significant_bits(data, pixels, values.dtype == dtype)
    values = values.reshape(pixels.rows, pixels.columns).astype(dtype.newbyteorder("="), copy=False)
    if unused_bits > 0:
        values = (values << unused_bits) >> unused_bits  # clears overlay bits and extends the sign
    slope, intercept = frame.slope or 1.0, frame.intercept or 0.0
    if slope == 1 and intercept.is_integer() and values.itemsize <= 2:
        return np.add(values, int(intercept), dtype=np.int32)
    return values.astype(np.float64) * slope + intercept


def _get_significant_bits(data: EncodedFrame, pixels: PixelEncoding, dtype_matches: bool) -> int:
    """Resolve a conflict between BitsStored and the codestream's precision as GDCM and ITK do."""
    codec = CODECS.get(pixels.transfer_syntax)
    if codec == JPEG_2000 and dtype_matches:
        return pixels.bits_allocated
    if codec == JPEG:
        return min(pixels.bits_stored, _read_jpeg_precision(data))
    return pixels.bits_stored


def _read_jpeg_precision(data: EncodedFrame) -> int:
    """Return the bits per sample from the start-of-frame segment of a valid JPEG stream."""
    offset = 2
    while data[offset] != 0xFF or data[offset + 1] not in JPEG_START_OF_FRAME_MARKERS:
        is_segment = data[offset] == 0xFF and data[offset + 1] != 0xFF
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4]) if is_segment else 1
    return data[offset + 4]


def _decompress_frame(data: EncodedFrame, pixels: PixelEncoding, dtype: np.dtype) -> np.ndarray:
    import imagecodecs

    codec = CODECS[pixels.transfer_syntax]
    decode = getattr(imagecodecs, codec)
    try:
        if codec != RLE:
            return decode(data)
        # Each RLE segment is one byte plane, most significant first. `dicomrle_decode` is avoided because
        # it crashes the process on a corrupt offset.
        segment_count, *offsets = np.frombuffer(data, "<u4", 16).tolist()
        byte_planes = [
            np.frombuffer(decode(data[start:stop]), np.uint8, pixels.rows * pixels.columns)
            for start, stop in pairwise([*offsets[:segment_count], None])
        ]
        return np.stack(byte_planes[::-1], axis=1).view(dtype)
    except (RuntimeError, ValueError) as error:
        raise _build_decoding_error(pixels) from error


def _build_decoding_error(pixels: PixelEncoding) -> InputError:
    return InputError(
        f"{pixels.file}: the pixel data (transfer syntax {uid.UID(pixels.transfer_syntax).name}) cannot be "
        "decoded. Export the series again, uncompressed."
    )

"""Segment a CT scan with the files of `python -m monai_ext export`, without torch or monai_ext.

python segment_onnx.py EXPORT_DIR SCAN.nii.gz MASK.nii.gz

It has none of `segment`'s quality control and few of its input checks: see docs/export.md.
An affine maps voxel indices to RAS millimeters. A bbox or ROI is a lower and an upper corner.
"""

import json
import os
import sys
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reports to Microsoft by default.
import onnxruntime


def build_affine(bbox, shape):
    spacing = (bbox[1] - bbox[0]) / shape
    return from_matvec(np.diag(spacing), bbox[0] + spacing / 2)


def transform_bbox(affine, axis_ranges):
    corners = apply_affine(affine, list(product(*axis_ranges)))
    return np.stack([corners.min(0), corners.max(0)])


def fit_roi(points, margin, min_size):
    bbox = np.stack([points.min(0), points.max(0)]) + margin
    return bbox + np.outer([-0.5, 0.5], np.maximum(min_size - (bbox[1] - bbox[0]), 0))


def resample_volume(volume, affine, target_affine, shape, order=1):
    matrix = np.linalg.solve(affine, target_affine)[:3]
    return ndimage.affine_transform(volume, matrix, output_shape=shape, order=order, mode="grid-constant")


def average_blocks(volume, affine, spacing):
    factors = np.clip(spacing / nib.affines.voxel_sizes(affine) + 0.501, 1, volume.shape).astype(int)
    shape = volume.shape // factors
    blocks = volume[tuple(map(slice, shape * factors))].reshape(np.column_stack([shape, factors]).ravel())
    return blocks.mean((1, 3, 5)), affine @ from_matvec(np.diag(factors * 1.0), (factors - 1) / 2)


def run_model(name, image):
    """Compute probabilities, (classes, R, A, S). A 2D network takes axial slices."""
    session = onnxruntime.InferenceSession(export_dir / f"{name}.onnx", providers=["CPUExecutionProvider"])
    if len(config.models[name]["input_shape"]) == 5:
        return session.run(None, {"image": image[None, None]})[0][0]
    return np.stack([session.run(None, {"image": x[None, None]})[0][0] for x in image.transpose(2, 0, 1)], -1)


def compute_labels(probabilities, affine, clean_up, previous_labels=None):
    """Compute the argmax without spurious connected components, and remove those from `probabilities`."""
    labels = np.stack([row.argmax(0).astype(np.uint8) for row in probabilities.swapaxes(0, 1)])
    for label_id, region in enumerate(ndimage.find_objects(labels) if clean_up else [], start=1):
        if region is None or label_id in config.multi_component_ids:
            continue
        components = ndimage.label(labels[region] == label_id)[0]
        sizes = np.bincount(components[components > 0])
        keep = sizes >= config.min_component_fraction * sizes.max()
        if previous_labels is not None and label_id in config.tapering_ids:
            keep |= np.bincount(components[previous_labels[region] == label_id], None, len(sizes)) > sizes / 2
        keep &= sizes * np.linalg.det(affine) / 1000 >= config.min_component_ml
        spurious = (components > 0) & ~keep[components]
        labels[region][spurious], probabilities[:, *region][:, spurious] = 0, np.eye(len(probabilities), 1)
    return labels


def localize_organs(volume, affine, bbox):
    """Return the centers and label ids of the voxels in the localizer's largest cluster of organs."""
    spacing, multiple = config.localizer_spacing, config.localizer_size_multiple
    shape = multiple * np.ceil((bbox[1] - bbox[0]) / spacing / multiple - 1e-3).astype(int)
    shape = np.maximum(shape, config.localizer_min_size)
    target_affine = build_affine(bbox.mean(0) + np.outer([-0.5, 0.5], shape * spacing), shape)
    image = resample_volume(*average_blocks(volume, affine, config.localizer_smoothing), target_affine, shape)
    labels = compute_labels(run_model("localizer", image) * (image > 0), target_affine, clean_up=True)
    foreground = np.isin(labels, config.roi_ids)
    clusters = ndimage.label(ndimage.maximum_filter(foreground, config.max_gap_voxels + 1))[0]
    foreground &= clusters == np.bincount(clusters[foreground], minlength=1).argmax()
    return apply_affine(target_affine, np.argwhere(foreground)), labels[foreground]


def run_coarse_pass(working, roi):
    """Return the probabilities, affine and labels of `roi` in `working`, a volume and its affine."""
    shape = [*config.grid, int(np.ceil((roi[1, 2] - roi[0, 2]) / config.slice_spacing_mm))][:3]
    affine = build_affine(roi, shape)
    probabilities = run_model("network", resample_volume(*working, affine, shape))
    return probabilities, affine, compute_labels(probabilities, affine, config.clean_up)


def is_truncating(probabilities, affine, labels, side, axis):
    """Return whether an organ extends into the ROI's lower (0) or upper (1) face."""
    outer, inner = np.moveaxis(labels, axis, 0)[[-1, -2] if side else [0, 1]]
    face = np.take_along_axis(probabilities.take(-side, axis + 1), inner[None], 0)[0]
    count = np.isin(inner[face > config.min_border_probability], config.roi_ids).sum()
    area_mm2 = count * np.linalg.det(affine) / affine[axis, axis]
    return area_mm2 >= config.min_border_area_mm2 or np.isin(outer, config.roi_ids).any()


def run_localized_pass(working, bbox):
    """Return the ROI and its coarse pass, expanded while it truncates an organ. None means no abdomen."""
    (points, label_ids), voxel_mm3 = localize_organs(*working, bbox), config.localizer_spacing**3
    if len(points) * voxel_mm3 / 1000 < config.min_abdomen_ml:
        return None, None
    roi = fit_roi(points, config.roi_margin, config.min_roi_size)
    for expansion_count in range(config.max_roi_expansions + 1):
        _, affine, labels = coarse = run_coarse_pass(working, roi)
        sampled = ndimage.map_coordinates(labels, apply_affine(np.linalg.inv(affine), points).T, order=0)
        total = len(points) + np.isin(labels, config.roi_ids).sum() * np.linalg.det(affine) / voxel_mm3
        if 2 * (sampled == label_ids).sum() / total < config.min_localizer_dice:
            return None, None
        faces = np.reshape([is_truncating(*coarse, *face) for face in np.ndindex(2, 3)], (2, 3))
        faces &= [roi[0] > bbox[0], roi[1] < bbox[1]]
        if expansion_count == config.max_roi_expansions or not faces.any():
            return roi, coarse
        roi = roi + config.roi_expansion_mm * faces * [[-1], [1]]


def run_refinement_pass(working, bbox, roi, coarse, coarse_affine, labels):
    """Segment the thin organs' surroundings on a finer and taller grid, and blend that with `coarse`."""
    points = apply_affine(coarse_affine, np.argwhere(np.isin(labels, config.thin_ids)))[:, :2]
    plane_roi = fit_roi(points, config.refinement_margin, config.min_refinement_size)
    z_extension = [-1, 1] * (np.clip(roi[:, 2] + config.refinement_z_margin, *bbox[:, 2]) - roi[:, 2])
    below, above = np.ceil(np.maximum(z_extension, 0) / coarse_affine[2, 2]).astype(int)
    plane, size, depth = np.array(labels.shape[:2]), np.ptp(roi, 0)[:2], below + labels.shape[2] + above
    fine = np.maximum(np.round(plane * size / np.ptp(plane_roi, 0)), plane).astype(int)
    center = (plane_roi.mean(0) - roi[0, :2]) / size * fine
    start = np.round(center - plane / 2).astype(int).clip(0, fine - plane)
    affine = build_affine(roi, [*fine, labels.shape[2]]) @ from_matvec(np.eye(3), [0, 0, -below])
    crop = affine @ from_matvec(np.eye(3), [*start, 0]), [*plane, depth + -depth % config.depth_multiple]
    refined = run_model("network", resample_volume(*working, *crop))[..., :depth]
    for label_id in set(range(1, len(refined))) - set(config.long_ids):  # Only long organs leave the ROI.
        refined[label_id, ..., :below] = refined[label_id, ..., depth - above :] = 0
    refined[0] = 1 - refined[1:].sum(0)

    distances = (n / 2 - abs(np.arange(n) + 0.5 - n / 2) for n in labels.shape)  # to the grid's border
    x, y, z = (np.minimum(distance / config.blend_ramp_voxels, 1) for distance in distances)
    weight = config.refinement_weight * np.outer(x, y)[..., None]
    weight = weight / (weight + np.pad(z, (below, above)))
    zoom = partial(ndimage.zoom, order=1, mode="nearest", grid_mode=True)
    matrices = [zoom(np.eye(n), (m / n, 1)) for n, m in zip(plane, fine, strict=True)]
    blended = np.zeros((len(coarse), *fine, depth), np.float32)
    blended[0], region = 1, tuple(map(slice, start, start + plane))
    for n, channel in enumerate(blended):
        channel[..., below : depth - above] = np.einsum("ai,bj,ijk->abk", *matrices, coarse[n], optimize=True)
        channel[region] += weight * (refined[n] - channel[region])
    previous_labels = resample_volume(labels, coarse_affine, affine, blended.shape[1:], order=0)
    return blended, affine, compute_labels(blended, affine, config.clean_up, previous_labels)


def restore_mask(scan, probabilities, affine, labels):
    """Interpolate each organ's lead over the background to the grid of `scan`, and take the largest."""
    mask, max_lead = np.zeros(scan.shape, np.uint8), np.zeros(scan.shape, np.float32)
    for label_id, box in enumerate(ndimage.find_objects(labels), start=1):
        if box is not None:
            bbox = transform_bbox(np.linalg.solve(scan.affine, affine), [(s.start - 1, s.stop) for s in box])
            lower, upper = np.ceil(bbox).astype(int).clip(0, scan.shape)
            crop, region = scan.affine @ from_matvec(np.eye(3), lower), tuple(map(slice, lower, upper))
            lead = resample_volume(probabilities[label_id] - probabilities[0], affine, crop, upper - lower)
            mask[region][lead > max_lead[region]] = label_id
            max_lead[region] = np.maximum(lead, max_lead[region])
    return mask


def segment_scan(scan):
    """Compute the uint8 mask of `scan`, a nibabel image."""
    canonical, (low, high) = nib.as_closest_canonical(scan), config.window
    volume = np.nan_to_num(np.asarray(canonical.dataobj, np.float32), nan=low)
    if volume.min() > -5:
        sys.exit("The scan has no negative values, so it is not a CT in Hounsfield units.")
    volume, affine = average_blocks(volume.clip(low, high), canonical.affine, config.working_spacing)
    working = (volume - low) / (high - low), affine
    if config.whole_scan:
        bbox = transform_bbox(scan.affine, [(-0.5, n - 0.5) for n in scan.shape])
        roi, prediction = bbox, run_coarse_pass(working, bbox)
    else:
        bbox = transform_bbox(affine, [(-0.5, n - 0.5) for n in volume.shape])
        roi, prediction = run_localized_pass(working, bbox)
    if roi is None:
        print("No abdomen was found, so the mask is empty.", file=sys.stderr)
        return np.zeros(scan.shape, np.uint8)
    if config.refine and np.isin(prediction[2], config.thin_ids).any():
        prediction = run_refinement_pass(working, bbox, roi, *prediction)
    return restore_mask(scan, *prediction)


if len(sys.argv) != 4 or Path(sys.argv[3]).exists():
    sys.exit("Usage: segment_onnx.py EXPORT_DIR SCAN MASK, where MASK does not exist yet.")
export_dir, scan_path, mask_path = map(Path, sys.argv[1:])
config = SimpleNamespace(**json.loads((export_dir / "pipeline.json").read_bytes()))
requirements = {"format_version": 1, "channels": ["CT"], "patch_spacing": None, "custom_transforms": []}
for key, supported in requirements.items():
    if vars(config)[key] != supported:
        sys.exit(f"This example needs {key} {supported}, and the export has {vars(config)[key]}.")
scan = nib.squeeze_image(nib.load(scan_path))
if scan.ndim != 3 or not (scan.header["sform_code"] or scan.header["qform_code"]):
    sys.exit(f"{scan_path} must be a 3D NIfTI file with an sform or a qform.")
nib.save(nib.Nifti1Image(segment_scan(scan), scan.affine, scan.header, dtype=np.uint8), mask_path)

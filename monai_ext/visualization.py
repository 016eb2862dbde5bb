"""Slice selection, and previews drawn with Pillow. Only the displayed slices of a scan are copied."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from monai_ext.io.masks import get_organ_color
from monai_ext.io.volume import Volume, compute_intensity_range

WINDOW_HU = (-160, 240)
# The RAS axis normal to each plane, and the patient's directions at the image's left and right.
PLANES = {"axial": (2, "R", "L"), "coronal": (1, "R", "L"), "sagittal": (0, "A", "P")}
SAMPLES_PER_AXIS, Z_MARGIN_MM = 128, 120

PANEL_SIZE, PADDING, LINE_HEIGHT, FONT_SIZE, CONTOUR_WIDTH = 440, 12, 24, 15, 2
PREVIEW_WIDTH = 3 * PANEL_SIZE + 4 * PADDING
LEGEND_COLUMNS, CAPTION_WIDTH = 4, 170
BACKGROUND_COLOR, TEXT_COLOR, MUTED_COLOR, WARNING_COLOR = "#181818", "#f0f0f0", "#969696", "#ffc850"


class SliceView(NamedTuple):
    """A slice in radiological convention, bottom row first, with its labels and pixel spacing in mm."""

    image: np.ndarray
    labels: np.ndarray
    spacing: np.ndarray


class LegendEntry(NamedTuple):
    organ: str
    text: str
    is_present: bool
    is_flagged: bool


def select_slices(
    scan: Volume, masks: Sequence[np.ndarray], organ_count: int, focus_id: int | None = None
) -> list[dict[str, SliceView]]:
    """Return each mask's `PLANES` through the first mask's `focus_id`, or else through the most organs."""
    orientation = io_orientation(scan.affine)
    image, spacing = apply_orientation(scan.array, orientation), scan.spacing[np.argsort(orientation[:, 0])]
    ras_masks = [apply_orientation(mask, orientation) for mask in masks]
    center, z_range = _find_view_center(ras_masks, organ_count, spacing)
    if focus_id is not None:
        center = find_label_center(ras_masks[0], focus_id)
        z_range = slice(min(z_range.start, center[2]), max(z_range.stop, center[2] + 1))

    source_range = compute_intensity_range(scan.array) if scan.channels else None

    def extract_slice(mask: np.ndarray, normal_axis: int) -> SliceView:
        index: list[int | slice] = [slice(None), slice(None), z_range]
        index[normal_axis] = center[normal_axis]
        pixels, labels = (np.array(array[tuple(index)][::-1].T) for array in (image, mask))
        if source_range:  # The first channel is shown, scaled to the window in which CT is drawn.
            pixels = np.interp(pixels, source_range, WINDOW_HU)
        return SliceView(pixels, labels, np.delete(spacing, normal_axis))

    return [
        {plane: extract_slice(mask, axis) for plane, (axis, _, _) in PLANES.items()} for mask in ras_masks
    ]


def find_label_center(mask: np.ndarray, label_id: int) -> list[int]:
    """Find the innermost voxel of the label's largest slice along the last axis. It must be present."""
    # Comparisons are vectorized only along positive strides, and a flip does not change an area.
    planes = np.flip(mask, tuple(axis for axis in (0, 1) if mask.strides[axis] < 0)).T
    index = int(np.argmax([np.count_nonzero(plane == label_id) for plane in planes]))
    depth = ndimage.distance_transform_cdt(np.pad(mask[:, :, index] == label_id, 1))[1:-1, 1:-1]
    return [*map(int, np.unravel_index(depth.argmax(), depth.shape)), index]


def render_preview(
    scan: Volume,
    mask: np.ndarray,
    organs: Sequence[str],
    legend: Sequence[LegendEntry],
    caption: Sequence[str],
    highlight_caption: bool,
    focus_id: int | None = None,
) -> Image.Image:
    """Render three planes with contours, in less time than importing matplotlib takes.

    Args:
        scan: in Hounsfield units.
        mask: label ids on the grid of `scan`.
        organs: label id n is `organs[n - 1]`.
        legend: the entries below the planes.
        caption: the paragraphs below the legend.
        highlight_caption: draw `caption` in the warning color.
        focus_id: the label id that the planes intersect. By default, as many organs as possible.
    """
    lines = [line for paragraph in caption for line in textwrap.wrap(paragraph, CAPTION_WIDTH)]
    legend_top = LINE_HEIGHT + PANEL_SIZE + 2 * PADDING
    caption_top = legend_top + LINE_HEIGHT * -(-len(legend) // LEGEND_COLUMNS)
    image = Image.new(
        "RGB", (PREVIEW_WIDTH, caption_top + LINE_HEIGHT * len(lines) + PADDING), BACKGROUND_COLOR
    )
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(FONT_SIZE)
    (views,) = select_slices(scan, [mask], len(organs), focus_id)
    suffix = f" through the {organs[focus_id - 1].replace('_', ' ')}" if focus_id else ""
    for column, (plane, view) in enumerate(views.items()):
        left, top = PADDING + column * (PANEL_SIZE + PADDING), PADDING + LINE_HEIGHT
        image.paste(_render_panel(view, organs), (left, top))
        draw.text((left + PANEL_SIZE // 2, PADDING), plane + suffix, TEXT_COLOR, anchor="ma")
        for direction, x in zip(
            PLANES[plane][1:], (left + PADDING, left + PANEL_SIZE - PADDING), strict=True
        ):
            position = (x, top + PANEL_SIZE // 2)
            draw.text(position, direction, TEXT_COLOR, anchor="mm", stroke_width=2, stroke_fill="black")
    for index, entry in enumerate(legend):
        row, column = divmod(index, LEGEND_COLUMNS)
        x, y = PADDING + column * PREVIEW_WIDTH // LEGEND_COLUMNS, legend_top + row * LINE_HEIGHT
        color = get_organ_color(entry.organ)
        draw.rectangle(
            (x, y + 2, x + FONT_SIZE, y + 2 + FONT_SIZE), color if entry.is_present else None, color
        )
        text_color = WARNING_COLOR if entry.is_flagged else TEXT_COLOR if entry.is_present else MUTED_COLOR
        draw.text((x + LINE_HEIGHT, y), f"{entry.organ.replace('_', ' ')}: {entry.text}", text_color)
    for row, line in enumerate(lines):
        text_color = WARNING_COLOR if highlight_caption else TEXT_COLOR
        draw.text((PADDING, caption_top + row * LINE_HEIGHT), line, text_color)
    return image


def _find_view_center(
    masks: list[np.ndarray], organ_count: int, spacing: np.ndarray
) -> tuple[list[int], slice]:
    """Find the voxel whose planes intersect the most organs, and the z range to show, from a subsample."""
    shape = masks[0].shape
    steps = [-(-size // SAMPLES_PER_AXIS) for size in shape]
    scores = [np.zeros(-(-size // step)) for size, step in zip(shape, steps, strict=True)]
    for mask in masks:
        samples = mask[:: steps[0], :: steps[1], :: steps[2]]
        coordinates = np.nonzero(samples)
        labels = samples[coordinates]
        for label_id in np.unique(labels[labels <= organ_count]):
            for score, indices in zip(scores, coordinates, strict=True):
                areas = np.bincount(indices[labels == label_id], minlength=len(score))
                score += np.sqrt(areas / areas.max())  # Normalized, or the liver would dominate.
    if not scores[2].any():
        return [size // 2 for size in shape], slice(0, shape[2])
    z_indices, margin = np.flatnonzero(scores[2]) * steps[2], round(Z_MARGIN_MM / spacing[2])
    center = [int(score.argmax()) * step for score, step in zip(scores, steps, strict=True)]
    return center, slice(max(0, z_indices[0] - margin), z_indices[-1] + margin + 1)


def _render_panel(view: SliceView, organs: Sequence[str]) -> Image.Image:
    extent_mm = view.spacing * view.image.shape[::-1]
    width, height = np.maximum(np.round(extent_mm * PANEL_SIZE / extent_mm.max()), 1).astype(int).tolist()
    low, high = WINDOW_HU
    gray = ((np.clip(view.image[::-1], low, high) - low) * (255 / (high - low))).astype(np.uint8)
    rgb = np.array(Image.fromarray(gray).resize((width, height), Image.Resampling.BILINEAR).convert("RGB"))
    label_image = Image.fromarray(view.labels[::-1].astype(np.uint8))
    labels = np.asarray(label_image.resize((width, height), Image.Resampling.NEAREST))
    size = 2 * CONTOUR_WIDTH + 1
    eroded = ndimage.minimum_filter(labels, size, mode="constant")
    contours = (labels > 0) & (eroded != ndimage.maximum_filter(labels, size))
    for label_id in np.unique(labels[contours]):
        rgb[contours & (labels == label_id)] = get_organ_color(organs[label_id - 1])
    panel = Image.new("RGB", (PANEL_SIZE, PANEL_SIZE))
    panel.paste(Image.fromarray(rgb), ((PANEL_SIZE - width) // 2, (PANEL_SIZE - height) // 2))
    return panel

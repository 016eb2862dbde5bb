"""Matplotlib figures of a scan with organ contours."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from monai_ext.io.masks import get_organ_color
from monai_ext.io.safe_write import write_atomically
from monai_ext.io.volume import Volume
from monai_ext.visualization import PLANES, WINDOW_HU, SliceView, select_slices

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["save_figure", "three_planes"]

PANEL_INCHES = 3.6


def three_planes(
    scan: Volume, masks: Mapping[str, np.ndarray], organs: Sequence[str], title: str
) -> "Figure":
    """Plot a row of axial, coronal and sagittal views per mask, through the point that shows the most organs.

    Args:
        scan: in Hounsfield units.
        masks: label ids in the shape of the scan's array, by row name.
        organs: label id n is `organs[n - 1]`.
        title: the figure's title.
    """
    masks = dict(masks) or {"": np.broadcast_to(np.uint8(0), scan.array.shape)}
    for name, mask in masks.items():
        if mask.shape != scan.array.shape:
            raise ValueError(f"masks[{name!r}] has shape {mask.shape}, expected {scan.array.shape}.")
    mask_views = select_slices(scan, list(masks.values()), len(organs))
    figure = create_figure(title, 3 * PANEL_INCHES, len(masks) * PANEL_INCHES + 1, organs)
    for row, name, views in zip(
        figure.subplots(len(masks), 3, squeeze=False), masks, mask_views, strict=True
    ):
        for axes, plane in zip(row, PLANES, strict=True):
            _draw_plane(axes, views[plane], plane, organs)
            axes.set_title(f"{name}: {plane}" if name else plane, fontsize=10, parse_math=False)
    return figure


def draw_views(panels: Mapping[str, "Axes"], scan: Volume, mask: np.ndarray, organs: Sequence[str]) -> None:
    """Draw `mask` on the caller's axes. The keys of `panels` are names of `PLANES`."""
    (views,) = select_slices(scan, [mask], len(organs))
    for plane, axes in panels.items():
        _draw_plane(axes, views[plane], plane, organs)


def create_figure(title: str, width: float, height: float, organs: Sequence[str]) -> "Figure":
    """Create an empty figure of `width` by `height` inches, with a title and a legend of `organs`."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(width, height), layout="constrained")
    FigureCanvasAgg(figure)
    figure.suptitle(title, parse_math=False)
    if organs:
        handles = [Line2D([], [], color=get_plot_color(organ), linewidth=3) for organ in organs]
        names = [organ.replace("_", " ") for organ in organs]
        column_count = 8 if max(map(len, names)) < 13 and width > 10 else 4
        legend = figure.legend(
            handles, names, loc="outside lower center", ncols=column_count, frameon=False, fontsize=9
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def save_figure(figure: "Figure", path: str | Path) -> None:
    """Write a figure atomically.

    Args:
        figure: for example, the result of `three_planes`.
        path: its suffix selects the format, such as `.png` or `.pdf`.
    """
    with write_atomically(Path(path)) as temporary_path:
        figure.savefig(temporary_path, dpi=100)


def get_plot_color(organ: str) -> tuple[float, float, float]:
    """Return the organ's RGB color in the range 0 to 1."""
    red, green, blue = get_organ_color(organ)
    return red / 255, green / 255, blue / 255


def _draw_plane(axes: "Axes", view: SliceView, plane: str, organs: Sequence[str]) -> None:
    from matplotlib.collections import LineCollection

    _, left_label, right_label = PLANES[plane]
    width, height = view.spacing * view.image.shape[::-1]
    low, high = WINDOW_HU
    axes.imshow(view.image, cmap="gray", vmin=low, vmax=high, origin="lower", extent=(0, width, 0, height))
    for label_id, organ in enumerate(organs, 1):
        if (organ_mask := view.labels == label_id).any():
            edges, color = list(_find_contour_edges(organ_mask) * view.spacing), get_plot_color(organ)
            lines = LineCollection(edges, colors=[color], linewidths=1, capstyle="round", label=organ)
            axes.add_collection(lines, autolim=False)
    for label, x, align in ((left_label, 0.02, "left"), (right_label, 0.98, "right")):
        bbox = {"facecolor": "black", "edgecolor": "none", "pad": 1}
        axes.text(x, 0.5, label, color="white", ha=align, va="center", transform=axes.transAxes, bbox=bbox)
    axes.set_axis_off()


def _find_contour_edges(mask: np.ndarray) -> np.ndarray:
    """Return the (x, y) endpoints of the pixel edges on the boundary of `mask`, in shape (n, 2, 2)."""
    vertical = np.argwhere(np.diff(mask, axis=1, prepend=False, append=False))[:, None, ::-1]
    horizontal = np.argwhere(np.diff(mask, axis=0, prepend=False, append=False))[:, None, ::-1]
    return np.concatenate([vertical + np.array([[0, 0], [0, 1]]), horizontal + np.array([[0, 0], [1, 0]])])

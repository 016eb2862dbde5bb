"""Print the table of docs/weights.md: each bundle's recorded Dice, and its time per scan once loaded.

python -m benchmarks.shipped SCAN
"""

import sys
import timeit
from functools import partial
from statistics import median

from benchmarks.tables import print_table
from monai_ext import Segmenter
from monai_ext.zoo.catalog import CATALOG
from monai_ext.zoo.shipped import ORGAN_GROUPS, format_mean_dice, read_shipped_scores


def main(scan: str) -> None:
    rows = []
    for name in CATALOG:
        scores = read_shipped_scores()[name]
        means = [mean for organs in ORGAN_GROUPS.values() for mean in format_mean_dice(scores, organs)]
        seconds = median(timeit.repeat(partial(Segmenter(name), scan), number=1, repeat=3))
        rows.append([f"[`{name}`](../bundles/{name}/docs/README.md)", *means, f"{seconds:.1f}"])
    print_table(["Bundle", "Seven organs", "Whole scan", "Six added", "Whole scan", "Seconds a scan"], *rows)


if __name__ == "__main__":
    main(*sys.argv[1:])

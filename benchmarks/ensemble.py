"""Compare an ensemble with its members run separately, excluding the loading of the bundles.

python -m benchmarks.ensemble SCAN [BUNDLE...]
"""

import cProfile
import sys
import timeit
from functools import partial

from benchmarks.tables import print_table
from monai_ext import Segmenter
from monai_ext.inferers.localization import localize_organs
from monai_ext.io.scans import read_scan
from monai_ext.transforms.post import restore_mask

DEFAULT_MEMBERS = ("unet_tsd", "unet_tsol", "attunet")
COUNTED_FUNCTIONS = {"Reads": read_scan, "Localizations": localize_organs, "Resamplings": restore_mask}


def measure_segmentation(bundles: list[str], scan: str) -> list[float]:
    """Return the seconds for `scan`, then the call count of each of `COUNTED_FUNCTIONS`."""
    segment = partial(Segmenter(bundles), scan)
    with cProfile.Profile() as profile:  # This is also the warm-up.
        segment()
    call_counts = {entry.code: entry.callcount for entry in profile.getstats()}
    seconds = min(timeit.repeat(segment, number=1, repeat=2))
    return [seconds, *(call_counts[function.__code__] for function in COUNTED_FUNCTIONS.values())]


def main(scan: str, *members: str) -> None:
    members = members or DEFAULT_MEMBERS
    member_rows = [measure_segmentation([name], scan) for name in members]
    separate = [sum(column) for column in zip(*member_rows, strict=True)]
    ensemble = measure_segmentation(list(members), scan)
    print_table(
        [", ".join(f"`{name}`" for name in members), "Seconds", *COUNTED_FUNCTIONS, "Time ratio"],
        ["Separately", *separate, ""],
        ["As an ensemble", *ensemble, ensemble[0] / separate[0]],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

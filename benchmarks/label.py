"""Compare a request to MONAI Label with a scan in a `segment` batch. The target ratio is at most 1.5.

.venv-label/bin/python benchmarks/label.py [SCAN.nii.gz ...]

`make .venv-label/.ready` creates that environment. The default is BTCV's test scans in $MONAI_EXT_DATA.
"""

import os
import shutil
import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median

from monai_ext.cli.main import main as monai_ext

sys.path.append(str(Path(__file__).parents[1]))
from tests.ecosystem.label_server import start_label_server

ROUNDS = 3
RESPONSE_FORMATS = {".nrrd, as for Slicer": {"result_extension": ".nrrd"}, ".nii.gz": {}}


def time_command(*argv: object) -> float:
    """Return the seconds of a command in this process, which excludes the imports."""
    start = time.perf_counter()
    with redirect_stdout(StringIO()):
        if monai_ext([str(argument) for argument in argv]):
            sys.exit(1)
    return time.perf_counter() - start


def main(scans: list[Path], work_dir: Path) -> None:
    for batch, copies in (("once", 1), ("twice", 2)):
        (work_dir / batch).mkdir()
        for index, scan in enumerate(scans * copies):
            shutil.copyfile(scan, work_dir / batch / f"scan{index}.nii.gz")
    studies = shutil.copytree(work_dir / "once", work_dir / "studies")
    time_command("label-add", "unet_tsd", work_dir / "app")
    time_command("segment", scans[0], work_dir / "warm.nii.gz")

    seconds: dict[str, list[float]] = {name: [] for name in ("segment batch", *RESPONSE_FORMATS)}
    with start_label_server(work_dir / "app", studies, work_dir) as server:
        for params in RESPONSE_FORMATS.values():
            server.infer("unet_tsd", "scan0", **params).raise_for_status()
        for round_index in range(ROUNDS):
            # The difference excludes loading the bundle, which MONAI Label also does only once.
            once, twice = (
                time_command("segment", work_dir / batch, work_dir / f"{batch}{round_index}")
                for batch in ("once", "twice")
            )
            seconds["segment batch"].append(twice - once)
            for response_format, params in RESPONSE_FORMATS.items():
                start = time.perf_counter()
                for index in range(len(scans)):
                    server.infer("unet_tsd", f"scan{index}", **params).raise_for_status()
                seconds[response_format].append(time.perf_counter() - start)

    print(f"Seconds per scan, median of {ROUNDS} rounds of {len(scans)} scans")
    for name, rounds in seconds.items():
        ratio = median(rounds) / median(seconds["segment batch"])
        print(f"{name:24}{median(rounds) / len(scans):6.2f} s{ratio:6.2f}x")


if __name__ == "__main__":
    paths = [Path(name) for name in sys.argv[1:]]
    paths = paths or sorted(Path(os.environ.get("MONAI_EXT_DATA", ""), "btcv").glob("imagesTs/*.nii.gz"))
    if not paths:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temp_dir:
        main(paths, Path(temp_dir))

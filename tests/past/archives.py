"""The runs and studies that earlier releases wrote, as recorded by `record.py`."""

import zipfile
from pathlib import Path

RELEASES = ("0.2.1", "0.3.0", "0.4.0", "0.5.0")
# The overrides with which the interrupted run and the study were started.
RECORDED_SETTINGS = {"features": [4, 8], "grid": 32, "epochs": 3, "network_def#locator_features": [2, 4]}


def extract_archive(release, output_dir, phantom_dir):
    """Extract `finished/`, `interrupted/` and `study/`, with their paths adjusted to this machine."""
    with zipfile.ZipFile(Path(__file__).with_name(f"written_by_{release}.zip")) as archive:
        archive.extractall(output_dir)
    for path in output_dir.rglob("*.json"):
        text = path.read_text().replace("/ROOT/data", str(phantom_dir))
        path.write_text(text.replace("/ROOT", str(output_dir)))
    return output_dir

"""Print, as JSON, one scan's seconds per stage and its mask's agreement with the eager float32 network.

python -m benchmarks.stages BUNDLE SCAN
"""

import cProfile
import json
import sys
import tempfile
from unittest import mock

import torch

from monai_ext import Segmenter
from monai_ext.inferers.localization import localize_organs
from monai_ext.inferers.passes import PassRunner
from monai_ext.io.masks import write_mask
from monai_ext.io.scans import read_scan
from monai_ext.results.measurements import compute_organ_table
from monai_ext.results.outputs import write_preview
from monai_ext.transforms.io import WindowScand
from monai_ext.transforms.post import restore_mask

STAGES = {
    "Read": read_scan,
    "Window": WindowScand.__call__,
    "Localization": localize_organs,
    "Coarse pass": PassRunner.run_localized_pass,
    "Refinement pass": PassRunner.run_refinement_pass,
    "Resampling": restore_mask,
    "Measurement": compute_organ_table,
    "Preview": write_preview,
    "Write": write_mask,
}


def main(bundle: str, scan: str) -> None:
    segmenter = Segmenter(bundle)
    optimized = segmenter(scan).mask.array
    with tempfile.TemporaryDirectory() as output_dir, cProfile.Profile() as profile:
        segmenter(scan).save(output_dir)
    seconds = {entry.code: entry.totaltime for entry in profile.getstats()}
    stages = {stage: seconds[function.__code__] for stage, function in STAGES.items()}
    gpu_gb = torch.cuda.max_memory_reserved() / 1e9 if torch.cuda.is_available() else ""

    torch.backends.cudnn.allow_tf32 = False
    with mock.patch(
        "monai_ext.inferers.organ_inferer.optimize_for_inference", lambda network, _: network.eval()
    ):
        eager = Segmenter(bundle, precision="float32")(scan).mask.array
    agreement = float((optimized == eager)[(optimized > 0) | (eager > 0)].mean())
    print(json.dumps({"stages": stages, "agreement": agreement, "gpu_gb": gpu_gb}))


if __name__ == "__main__":
    main(*sys.argv[1:])

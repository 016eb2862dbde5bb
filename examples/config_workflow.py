"""Run a bundle with MONAI's ConfigWorkflow: python examples/config_workflow.py BUNDLE_DIR SCANS MASKS"""

import sys

from monai.bundle import ConfigWorkflow

bundle, scans, masks = sys.argv[1:]

workflow = ConfigWorkflow(
    f"{bundle}/configs/inference.json", workflow_type="inference", dataset_dir=scans, output_dir=masks
)
workflow.initialize()
workflow.run()
workflow.finalize()

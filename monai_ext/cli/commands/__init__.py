"""The commands. Each imports torch and other large libraries only when it runs, to keep `--help` fast."""

from argparse import Namespace
from collections.abc import Callable

from monai_ext.cli.commands import bundles, experiments, review, scans
from monai_ext.cli.parser import CommandParser

# Each command's name, the function that declares its arguments, and the function that runs it.
COMMANDS: dict[str, tuple[Callable[[CommandParser], None] | None, Callable[[Namespace], None]]] = {
    "segment": (scans.add_segment_arguments, scans.run_segment_command),
    "review": (review.add_review_arguments, review.run_review_command),
    "measure": (scans.add_measure_arguments, scans.run_measure_command),
    "score": (scans.add_score_arguments, scans.run_score_command),
    "demo": (experiments.add_demo_arguments, experiments.run_demo_command),
    "check": (experiments.add_check_arguments, experiments.run_check_command),
    "study": (experiments.add_study_arguments, experiments.run_study_command),
    "report": (experiments.add_report_arguments, experiments.run_report_command),
    "list": (None, bundles.run_list_command),
    "copy": (bundles.add_copy_arguments, bundles.run_copy_command),
    "pack": (bundles.add_pack_arguments, bundles.run_pack_command),
    "export": (bundles.add_export_arguments, bundles.run_export_command),
    "upgrade": (bundles.add_upgrade_arguments, bundles.run_upgrade_command),
    "label-add": (bundles.add_label_add_arguments, bundles.run_label_add_command),
    "label-serve": (bundles.add_label_serve_arguments, bundles.run_label_serve_command),
}

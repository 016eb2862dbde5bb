"""The report of a study, generated only from the files in its run directories."""

from monai_ext.report.page import write_report

__all__ = ["write_report"]

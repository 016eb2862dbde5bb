"""Test and time this project on a GPU, and write one report. It takes five minutes, offline, without data."""

import argparse
import sys
from pathlib import Path

from benchmarks.gpu.report import Section, write_report
from benchmarks.processes import python

TIMEOUT_SECONDS = 290
PYTEST_ARGS = ["tests/bundles/test_cuda.py", "-v", "--no-header", "--disable-warnings", "--tb=short"]
# The tests' networks are small, so several processes share the GPU.
PYTEST_ARGS += ["--show-capture=no", "--numprocesses", "auto", "--maxprocesses", "4"]


def build_sections(*flags: str) -> list[Section]:
    """List the sections in order of importance. Time that one does not use goes to the later ones."""

    def build_command(measurement: str) -> list[object]:
        return python("benchmarks.gpu.measurements", measurement, *flags)

    return [
        Section("Environment", build_command("environment"), 25),
        Section("Training step", build_command("step"), 35, "3x plain in training"),
        Section("Forward pass", build_command("forward"), 25, "A forward pass in 10 ms"),
        Section("Short run", build_command("short_run"), 40, "300 epochs of 32 scans in 5 minutes"),
        Section("Scan", build_command("scan"), 35),
        Section("CUDA tests", python("pytest", *PYTEST_ARGS), 55),
        Section("Candidates: GPU layers and CUDA graphs", build_command("candidates"), 35),
        Section("Candidate: torch.compile", build_command("compile"), 45),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--seconds", type=float, default=TIMEOUT_SECONDS, help="timeout of the whole report")
    parser.add_argument("--rehearse", action="store_true", help="use small sizes, and allow a CPU")
    args = parser.parse_args()
    if not write_report(build_sections(*["--rehearse"] * args.rehearse), args.output, args.seconds):
        sys.exit(
            f"torch finds no CUDA GPU, so nothing was measured. {args.output} describes the environment."
        )
    print(f"The report is {args.output}.")


if __name__ == "__main__":
    main()

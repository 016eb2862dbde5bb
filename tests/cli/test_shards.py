"""Shards that fill one results directory, as processes and as a Slurm array."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest
import submitit
import torch

from monai_ext.cli.main import main
from monai_ext.io.safe_write import acquire_lock
from monai_ext.study import executors
from tests.cli.builders import read_cases_table
from tests.io.builders import save_nifti
from tests.study.builders import mock_slurm

pytestmark = pytest.mark.slow

SUMMARY_FILES = ("cases.csv", "volumes.csv", "skipped.csv", "review.html", "labels.ctbl")


def read_summary_files(directory):
    return {name: Path(directory, name).read_bytes() for name in SUMMARY_FILES}


def list_cases(stdout):
    return [json.loads(line)["case"] for line in stdout.splitlines()]


def run_shard(argv, stdout_path, barrier, fatal_suffix):
    """Run `segment`, and die by SIGKILL instead of moving a file that ends in `fatal_suffix` into place."""
    torch.set_num_threads(1)
    replace_path = Path.replace

    def replace_or_die(path, target):
        if fatal_suffix and Path(target).name.endswith(fatal_suffix) and ".partial" not in str(target):
            os.kill(os.getpid(), signal.SIGKILL)
        return replace_path(path, target)

    Path.replace, sys.stdout = replace_or_die, stdout_path.open("w")
    barrier.wait(300)
    sys.exit(main(argv))


def run_shards(argv, fatal_suffixes):
    """Run the shards that are the keys of `fatal_suffixes` at once, and return their exit codes.

    The key None is a process without `--shard`.
    """
    # Forking the test process would copy its OpenMP state, and spawning would import torch in each shard.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "monai_ext.workflows.segment", "monai_ext.bundle.inference"])
    barrier = context.Barrier(len(fatal_suffixes))
    processes = {
        index: context.Process(
            target=run_shard,
            args=(
                argv if index is None else [*argv, "--shard", f"{index}/8"],
                Path(f"{index}.jsonl"),
                barrier,
                suffix,
            ),
        )
        for index, suffix in fatal_suffixes.items()
    }
    for process in processes.values():
        process.start()
    for process in processes.values():
        process.join()
    return {index: process.exitcode for index, process in processes.items()}


def test_eight_shards_with_two_killed_match_one_process(segment, phantom, phantom_run, tmp_path):
    for index in range(8):
        save_nifti(tmp_path / f"in/site/p{index}.nii", phantom.array + index, phantom.affine)  # p0 is a again
    (tmp_path / "in/site/photo.png").write_bytes(b"x")
    (tmp_path / "in/site/empty.nii").touch()
    lines = ["in\\a.nii.gz", '"in\\b.nii.gz"', "in/site", "in/missing.nii"]
    (tmp_path / "scans.txt").write_text("\r\n".join(lines), encoding="utf-16")
    argv = ["segment", "scans.txt", "sharded", "--bundle", str(phantom_run), "--json", "--no-preview"]
    # One of them dies between a case's record and its mask.
    fatal_suffixes = {3: ".nii.gz", 7: ".json"}

    exit_codes = run_shards(argv, dict.fromkeys(range(8)) | fatal_suffixes)
    assert {index for index, code in exit_codes.items() if code == -signal.SIGKILL} == fatal_suffixes.keys()
    assert set((exit_codes | run_shards(argv, dict.fromkeys(fatal_suffixes))).values()) == {0, 1}

    assert run_shards([*argv[:2], "single", *argv[3:]], {None: None}) == {None: 1}
    assert read_summary_files("sharded") == read_summary_files("single")
    rows = read_cases_table("sharded")
    assert [row["source"] for row in rows.values()] == [
        *("a.nii.gz", "b.nii.gz", "missing.nii", "site/empty.nii", *(f"site/p{n}.nii" for n in range(8)))
    ]
    assert [name for name, row in rows.items() if row["status"] == "failed"] == ["missing", "site_empty"]
    assert "same scan as the case a." in rows["site_p0"]["reason"]
    printed = [name for index in range(8) for name in list_cases(Path(f"{index}.jsonl").read_text())]
    assert sorted(printed) == list(rows)
    assert not [*Path("sharded").glob(".monai_ext_busy*"), *Path("sharded").glob(".partial*")]


def test_scan_keeps_its_shard_when_input_grows(segment, tmp_path):
    def list_shards():
        return [list_cases(segment("in", "out", "--json", "--shard", f"{n}/2")[1]) for n in range(2)]

    before = list_shards()
    (tmp_path / "in/0.nii").touch()
    assert [[name for name in names if name != "0"] for names in list_shards()] == before
    assert list(read_cases_table()) == ["0", "a", "b"]


@pytest.mark.parametrize(
    ("held_suffix", "argv"),
    [
        ("", ["--shard", "0/2"]),
        ("-0-of-2", []),
        ("-0-of-2", ["--shard", "0/2"]),
        ("-1-of-3", ["--shard", "0/2"]),
    ],
)
def test_writers_that_could_share_a_case_exclude_each_other(segment, tmp_path, held_suffix, argv):
    with acquire_lock(tmp_path / f"out/.monai_ext_busy{held_suffix}", "busy"):
        status, _, err = segment("in", "out", *argv)
    assert status == 3 and "another command" in err and not list(tmp_path.glob("out/*.*[vz]"))


def test_only_last_running_shard_writes_tables(segment, tmp_path):
    with acquire_lock(tmp_path / "out/.monai_ext_busy-1-of-2", "busy"):
        assert segment("in", "out", "--shard", "0/2")[0] == 0 and not (tmp_path / "out/cases.csv").exists()
    assert segment("in", "out", "--shard", "1/2")[0] == 0 and list(read_cases_table()) == ["a", "b"]


def test_local_jobs_write_same_tables_as_one_process(segment):
    status, out, _ = segment("in", "parallel", "--jobs", "2", "--json")
    assert status == 0 and sorted(list_cases(out)) == ["a", "b"]
    assert segment("in", "serial")[0] == 0
    assert Path("parallel/volumes.csv").read_bytes() == Path("serial/volumes.csv").read_bytes()


def test_slurm_array_reports_cases_and_exit_code(segment, tmp_path, monkeypatch):
    cluster = mock_slurm(tmp_path / "bin", monkeypatch)
    monkeypatch.setattr(executors, "SLURM_POLL_SECONDS", 0.05)
    (tmp_path / "in/c.nii").touch()
    in_absolute = str(tmp_path / "in")  # The mock runs tasks in its own directory.
    argv = [in_absolute, str(tmp_path / "out"), "--json", "--device", "cpu", "--jobs", "2"]
    status, out, err = segment(*argv, "--slurm", "{partition: short}")
    assert status == 1 and "Errors in 1 of 2 shards" in err and "c.nii: the file is empty" in err
    assert sorted(list_cases(out)) == list(read_cases_table()) == ["a", "b", "c"]
    script = (cluster / "submitted.sh").read_text()
    assert "--array=0-1" in script and "--partition=short" in script and "gpus" not in script

    (cluster / "hold").touch()
    (cluster / "queue").touch()  # The jobs leave the queue without running.
    monkeypatch.setattr(submitit.SlurmJob, "watcher", submitit.slurm.slurm.SlurmInfoWatcher())
    status, out, err = segment(*argv, "--slurm", "{}")
    assert (status, out) == (3, "") and err.count("left the Slurm queue") == 2

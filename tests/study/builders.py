"""Mock jobs and mock Slurm commands."""

import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

SLURM_COMMANDS = {
    # Keeps the script and, unless there is a file named `hold`, runs it once for each task of the array.
    "sbatch": """
grep -q partition=closed "$1" && echo "invalid partition" >&2 && exit 1
cp "$1" submitted.sh
echo "Submitted batch job 77"
[ -e hold ] && exit
for task in $(seq 0 "$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' submitted.sh)"); do
    SLURM_JOB_ID=$((77 + task)) SLURM_ARRAY_JOB_ID=77 SLURM_ARRAY_TASK_ID=$task bash submitted.sh >>log 2>&1
done >/dev/null 2>&1 &
""",
    "srun": 'while [ "$1" != --output ]; do shift; done; shift 2; exec "$@"',
    "sacct": "echo 'JobID|State|NodeList'; cat accounting",
    # Each call runs the next line of the file `queue`. Without that file, all tasks are queued.
    "squeue": """
[ -e queue ] || exec printf '77_%s\\n' 0 1 2
line=$(head -n 1 queue)
tail -n +2 queue >rest && mv rest queue
eval "$line"
""",
    "scancel": 'echo "$1" >>cancelled',
}


@dataclass
class ProbeJob:
    """A job that holds a lock while it runs, and records its time span and environment."""

    run_dir: Path
    seconds: float = 0.0
    error: str | None = None

    def __call__(self):
        if self.error == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        with FileLock(self.run_dir / "alive"):
            started = time.time()
            (self.run_dir / "started").touch()
            time.sleep(self.seconds)
        record = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
        (self.run_dir / "record.json").write_text(json.dumps({"span": [started, time.time()], **record}))
        return self.error

    @property
    def record(self):
        return json.loads((self.run_dir / "record.json").read_text())


def mock_slurm(directory, monkeypatch):
    directory.mkdir()
    for name, script in SLURM_COMMANDS.items():
        (directory / name).write_text(f'#!/bin/bash\ncd "$(dirname "$0")"\n{script}\n')
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    return directory

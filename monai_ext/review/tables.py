"""Updating a results directory's summary files in the background, after decisions.

Reading thousands of records would hold the server's GIL and delay its slices, so a subprocess does it.
"""

import subprocess
import sys
from pathlib import Path
from threading import Event, Thread

from monai_ext.errors import describe_error
from monai_ext.results.store.cohort import write_cohort_files
from monai_ext.results.store.decisions import DECISIONS_DIR

DEBOUNCE_S = 1.0
ERROR_PREFIX = "The decisions are saved, but the tables were not updated."


class TableUpdater:
    """Regenerate the summary files of `results_dir` in a thread, merging requests that arrive together.

    Attributes:
        error: why the last update failed, or "".
    """

    def __init__(self, results_dir: Path) -> None:
        self.results_dir, self.error = results_dir, ""
        self._is_requested, self._is_closed = Event(), Event()
        self._thread = Thread(target=self._process_requests, daemon=True)
        self._thread.start()

    def request_update(self) -> None:
        self._is_requested.set()

    def close(self) -> None:
        """Run a final update and wait for it."""
        self._is_closed.set()
        self._is_requested.set()
        self._thread.join()

    def _process_requests(self) -> None:
        is_last = False
        while not is_last:
            self._is_requested.wait()
            self._is_closed.wait(DEBOUNCE_S)
            self._is_requested.clear()
            is_last = self._is_closed.is_set()
            if (self.results_dir / DECISIONS_DIR).exists():
                self._update_tables()

    def _update_tables(self) -> None:
        process = subprocess.run(
            [sys.executable, "-m", __name__, self.results_dir],
            cwd=Path(__file__).parents[2],  # With -m, the package is imported from this directory.
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,  # Ctrl+C must not interrupt it.
        )
        self.error = f"{ERROR_PREFIX} {process.stderr.strip()}" if process.returncode else ""


if __name__ == "__main__":
    try:
        for message in write_cohort_files(Path(sys.argv[1])):
            print(message)
    except Exception as error:
        sys.exit(describe_error(error))

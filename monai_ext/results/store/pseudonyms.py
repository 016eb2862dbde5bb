"""Pseudonymous case names: keyed digests of the scans' paths, whose key is kept outside the results."""

import hmac
import logging
import os
import re
import secrets
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from monai_ext.errors import InputError
from monai_ext.io.discovery import ScanSource
from monai_ext.io.safe_write import acquire_lock, write_atomically
from monai_ext.io.tables import read_csv, write_csv
from monai_ext.results.measurements import Row

logger = logging.getLogger(__name__)

# Starts the `source` of a pseudonymized case, which is a keyed digest of its relative path.
SOURCE_PREFIX = "pseudonym:"
FINGERPRINT_FILE = "records/pseudonym_key.digest"
KEY_BYTES, MIN_KEY_BYTES, PSEUDONYM_LENGTH = 32, 16, 16
LOCK_TIMEOUT_S = 600
TABLE_COLUMNS = ("case", "source", "series")


class PseudonymKey:
    """A secret in the file `path`, which is generated if it is missing, and the lookup table beside it."""

    def __init__(self, path: Path) -> None:
        self.path, self.table_path = path, path.with_name(f"{path.name}.csv")

    def compute_digest(self, value: object) -> str:
        """Return an HMAC of `value`. A plain digest of a path could be matched by enumerating patient ids."""
        return hmac.digest(self._secret, ascii(value).encode(), "sha256").hex()

    def format_source(self, relative_path: str) -> str:
        return SOURCE_PREFIX + self.compute_digest(relative_path)[:PSEUDONYM_LENGTH]

    def redact_skipped_row(self, row: Row) -> Row:
        reason = re.sub(r"^(\d+ files) such as .*: ", r"\1: ", row["reason"], flags=re.DOTALL)
        return {"source": self.format_source(row["source"]), "reason": reason}

    def add_to_table(self, sources: Iterable[ScanSource]) -> None:
        """Record the path of each case, for re-identification. The rows of other cases are kept."""
        if not os.access(self.path.parent, os.W_OK):  # As for a mounted secret.
            logger.warning(f"{self.table_path}: not written, since its directory is read-only.")
            return
        with self._lock():
            stored = (
                {row["case"]: row for row in read_csv(self.table_path)} if self.table_path.exists() else {}
            )
            rows = stored | {
                source.name: {"case": source.name, "source": str(source.path), "series": source.label}
                for source in sources
            }
            if rows != stored:
                with write_atomically(self.table_path) as temporary_path:
                    write_csv(temporary_path, rows.values(), TABLE_COLUMNS)
                    temporary_path.chmod(0o600)

    @cached_property
    def _secret(self) -> bytes:
        if not self.path.exists():
            with self._lock():  # Shards that start together must agree on one key.
                if not self.path.exists():
                    with write_atomically(self.path) as temporary_path:
                        temporary_path.touch(0o600)
                        temporary_path.write_text(secrets.token_hex(KEY_BYTES) + "\n", encoding="ascii")
        if not self.path.is_file() or len(secret := self.path.read_bytes().strip()) < MIN_KEY_BYTES:
            raise InputError(
                f"{self.path}: pseudonym_key must be a file of at least {MIN_KEY_BYTES} bytes. "
                "Specify a new path to have a key generated."
            )
        return secret

    def _lock(self) -> AbstractContextManager:
        lock_path = self.path.with_name(f".{self.path.name}.lock")
        return acquire_lock(lock_path, f"{self.path}: another command is using it.", LOCK_TIMEOUT_S)


def check_pseudonym_key(directory: Path, key: PseudonymKey | None, has_named_cases: bool) -> None:
    """Raise `InputError` unless the results in `directory` were written with `key`, or both have none."""
    fingerprint_path = directory / FINGERPRINT_FILE
    if key and key.path.resolve().is_relative_to(directory.resolve()):
        raise InputError(f"{key.path}: pseudonym_key must be outside the results directory {directory}.")
    if fingerprint_path.exists():
        if not (key and key.path.exists() and fingerprint_path.read_text() == key.compute_digest(None)):
            raise InputError(f"{directory}: contains pseudonymized cases. Specify their --pseudonym_key.")
    elif key and has_named_cases:
        raise InputError(f"{directory}: contains cases without pseudonyms. Use another directory.")


def write_key_fingerprint(directory: Path, key: PseudonymKey) -> None:
    with write_atomically(directory / FINGERPRINT_FILE) as temporary_path:
        temporary_path.write_text(key.compute_digest(None))

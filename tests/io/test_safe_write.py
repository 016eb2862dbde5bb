import errno
import os

import pytest

from monai_ext.errors import InputError
from monai_ext.io.safe_write import (
    MANIFEST_NAME,
    OverwriteError,
    OverwriteGuard,
    acquire_lock,
    check_first_lines,
    check_writable,
)


def write_guarded(directory, name, text):
    with OverwriteGuard(directory).writing(directory / name) as temporary_path:
        temporary_path.write_text(text)


def test_guard_replaces_recorded_file_after_directory_move(tmp_path):
    write_guarded(tmp_path / "a", "masks/smith.txt", "first")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    write_guarded(moved, "masks/smith.txt", "second")
    assert (moved / "masks/smith.txt").read_text() == "second"
    assert "smith" not in (moved / MANIFEST_NAME).read_text()


@pytest.mark.parametrize("name", ["edited", "unmanaged", "copied"])
def test_guard_preserves_unmanaged_file(tmp_path, name):
    write_guarded(tmp_path, "edited", "generated")
    texts = {"edited": "generated, corrected", "unmanaged": "external", "copied": "generated"}
    (tmp_path / name).write_text(texts[name])
    with pytest.raises(InputError, match=f"{name}: was made or changed"):
        write_guarded(tmp_path, name, "new")
    OverwriteGuard(tmp_path).remove([tmp_path / name])
    assert (tmp_path / name).read_text() == texts[name]
    assert not list(tmp_path.glob(".partial*"))


def test_guard_preserves_concurrent_edit(tmp_path):
    write_guarded(tmp_path, "table", "generated")
    with pytest.raises(InputError), OverwriteGuard(tmp_path).writing(tmp_path / "table") as temporary_path:
        temporary_path.write_text("new")
        (tmp_path / "table").write_text("edited")
    assert (tmp_path / "table").read_text() == "edited"


def test_back_up_moves_only_modified_files(tmp_path):
    for name in ("same", "deep/edited"):
        write_guarded(tmp_path, name, "generated")
    (tmp_path / "deep/edited").write_text("edited")
    (notice,) = OverwriteGuard(tmp_path).back_up([tmp_path / name for name in ("same", "deep/edited", "new")])
    (backup_dir,) = tmp_path.glob("earlier_*")
    assert str(backup_dir) in notice and (backup_dir / "deep/edited").read_text() == "edited"
    assert (tmp_path / "same").exists() and not (tmp_path / "deep/edited").exists()


def test_check_first_lines_rejects_only_files_with_another_first_line(tmp_path):
    (tmp_path / "edited").write_text("# table\nedited row")
    (tmp_path / "unmanaged").write_text("notes")
    check_first_lines({tmp_path / "edited": "# table", tmp_path / "missing": "# table"})
    with pytest.raises(OverwriteError, match="unmanaged: was made or changed"):
        check_first_lines({tmp_path / "unmanaged": "# table"})


def test_check_writable_rejects_path_below_file(tmp_path):
    check_writable(tmp_path / "new/results")
    (tmp_path / "new").touch()
    with pytest.raises(InputError, match="new: is a file"):
        check_writable(tmp_path / "new/results")


def test_acquire_lock_is_exclusive_until_released(tmp_path):
    path = tmp_path / "run/.lock"
    with acquire_lock(path, "busy"), pytest.raises(InputError, match=r"^busy$"), acquire_lock(path, "busy"):
        pass
    with acquire_lock(path, "busy", remove=True) as lock_file:
        assert lock_file == path and path.exists()
    assert not path.exists()


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_acquire_lock_is_exclusive_without_flock(tmp_path, monkeypatch, error_number):
    def fail_flock(*args):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", fail_flock)
    path = tmp_path / ".lock"
    for _ in range(2):
        with acquire_lock(path, "Busy.", remove=True) as lock_file:
            assert lock_file.exists()
            with (
                pytest.raises(InputError, match=r"Busy\..*delete .*\.lock\.soft"),
                acquire_lock(path, "Busy."),
            ):
                pass
        assert not list(tmp_path.iterdir())

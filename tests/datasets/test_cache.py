"""The case cache avoids reading scans, never changes a result, and is private."""

import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.transforms import Compose, Lambdad

from monai_ext.datasets import CaseDataset, cache, cases, loaders
from monai_ext.datasets.checks import check_data
from monai_ext.datasets.loaders import describe_transforms
from monai_ext.errors import InputError
from monai_ext.inferers.pseudo_labels import AddPseudoLabelsd
from monai_ext.networks import OrganNet
from monai_ext.transforms import CompactCased, RandCropResampled, ReadCased, WindowScand

ORGANS = ["spleen", "liver"]
AFFINE = np.diag([2.0, 2, 2, 1])
SHAPE = (48, 48, 40)


def save_labels(path, label_id=1):
    labels = np.zeros(SHAPE, np.uint8)
    labels[10:30, 10:30, 10:30] = label_id
    nib.save(nib.Nifti1Image(labels, AFFINE), path)


@pytest.fixture
def items(tmp_path):
    """Write three cases uncompressed, so that new labels do not change a file's size."""
    (tmp_path / "data").mkdir()
    data_list = []
    for index in range(3):
        image, label = (str(tmp_path / "data" / f"{kind}{index}.nii") for kind in ("smith", "labels"))
        scan = np.random.default_rng(index).integers(-50, 200, SHAPE, np.int16)
        scan[:4] = -1000
        nib.save(nib.Nifti1Image(scan, AFFINE), image)
        save_labels(label)
        data_list.append({"name": f"smith{index}", "split": "training", "image": image, "label": label})
    return data_list


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("MONAI_EXT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "TIMESTAMP_RESOLUTION_NS", 0)  # as if the files were old
    return tmp_path / "cache" / "monai_ext_cases"


@pytest.fixture
def read_paths(monkeypatch):
    """Record the paths of the scans that are read."""
    paths, load_scan = [], cases.load_scan
    monkeypatch.setattr(
        cases,
        "load_scan",
        lambda path, *args, **kwargs: paths.append(path) or load_scan(path, *args, **kwargs),
    )
    return paths


def load_cases(items, window=(-125, 275), extra=()):
    steps = [ReadCased(ORGANS), WindowScand(window), *extra, CompactCased(ORGANS), RandCropResampled(32)]
    dataset = CaseDataset(items, Compose(steps))
    assert dataset.load() == []
    return dataset


def get_samples(dataset):
    outputs = [dataset[loaders.SampleSpec(case, seed=case, progress=0.5)] for case in range(len(dataset))]
    return torch.stack([sample["image"] + sample["label"] for sample in outputs])


@pytest.fixture
def uncached_samples(items, cache_dir, monkeypatch):
    """Compute the samples with the cache disabled."""
    with monkeypatch.context() as patch:
        patch.setenv("MONAI_EXT_CACHE_GB", "0")
        expected = get_samples(load_cases(items))
    assert not cache_dir.exists()
    return expected


def test_cache_second_load_reads_no_scan_after_files_move(items, uncached_samples, read_paths, tmp_path):
    first = check_data(items, ORGANS)
    assert torch.equal(get_samples(load_cases(items)), uncached_samples) and len(read_paths) == 6
    moved = [
        {"name": f"jones{n}", "split": "test"}
        | {key: shutil.copy(item[key], tmp_path / f"{key}{n}.nii") for key in ("image", "label")}
        for n, item in enumerate(items)
    ]
    second = check_data(moved, ORGANS)
    assert second.get_digests("test") == {
        f"jones{n}": first.get_digests("training")[f"smith{n}"] for n in range(3)
    }
    assert np.array_equal(second.get_fingerprints("test"), first.get_fingerprints("training"))
    assert torch.equal(get_samples(load_cases(moved)), uncached_samples) and len(read_paths) == 6


def test_cache_detects_new_labels_of_same_size_and_mtime(items):
    assert load_cases(items).get_organ_presence() == [True, False]
    before, status = check_data(items, ORGANS).get_digests("training"), Path(items[0]["label"]).stat()
    save_labels(items[0]["label"], label_id=2)
    os.utime(items[0]["label"], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_cases(items).get_organ_presence() == [True, True]
    assert dict(check_data(items, ORGANS).get_digests("training").items() - before.items()).keys() == {
        "smith0"
    }


def test_cache_detects_new_data_behind_detached_header(items, tmp_path):
    item = items[0] | {"label": str(tmp_path / "labels.mhd")}
    for label_id in (1, 2):
        save_labels(items[0]["label"], label_id)
        sitk.WriteImage(sitk.ReadImage(items[0]["label"]), item["label"])
        assert load_cases([item]).get_organ_presence() == [label_id == 1, label_id == 2]


def test_cache_key_includes_settings_scheme_weights_and_code(
    items, uncached_samples, read_paths, monkeypatch
):
    assert not torch.equal(get_samples(load_cases(items, window=(0, 100))), uncached_samples)
    assert torch.equal(get_samples(load_cases(items)), uncached_samples)
    assert load_cases([items[0] | {"label_ids": {"liver": [1]}}]).get_organ_presence() == [False, True]
    one, other = (AddPseudoLabelsd(OrganNet(ORGANS, features=[2, 2]), ORGANS) for _ in range(2))
    assert describe_transforms([one]) == describe_transforms([one]) != describe_transforms([other])
    read_paths.clear()
    monkeypatch.setattr(cache, "_compute_code_digest", lambda: "the next release")
    load_cases(items)
    assert len(read_paths) == 3


def test_cache_never_reuses_result_of_user_transform(items):
    def compute_max_value(factor):
        return get_samples(load_cases(items, extra=[Lambdad("image", lambda image: image * factor)])).max()

    assert compute_max_value(1) > 1.5 and compute_max_value(0) == 1


def test_cache_survives_deletion_and_corruption(items, uncached_samples, cache_dir):
    dataset = load_cases(items)
    shutil.rmtree(cache_dir)
    assert torch.equal(get_samples(dataset), uncached_samples)
    for corrupt in (
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content[:20],
        lambda _: b"",
    ):
        dataset = load_cases(items)
        for path in cache_dir.iterdir():
            path.write_bytes(corrupt(path.read_bytes()))
        assert torch.equal(get_samples(dataset), uncached_samples)


def test_cache_rejects_changed_case_without_entry(items, cache_dir):
    dataset = load_cases(items)
    shutil.rmtree(cache_dir)
    save_labels(items[0]["label"], label_id=2)
    with pytest.raises(InputError, match=r"smith0\.nii: the scan or its labels changed"):
        dataset[0]


def test_cache_is_private_and_stores_no_case_name(items, cache_dir):
    cache_dir.mkdir(parents=True)
    cache_dir.chmod(0o755)
    check_data(items, ORGANS)
    load_cases(items)
    content = b"".join(path.name.encode() + path.read_bytes() for path in cache_dir.iterdir())
    assert len(content) > 3 * np.prod(SHAPE) and b"smith" not in content
    assert cache_dir.stat().st_mode & 0o777 == 0o700


def test_cache_verifies_digest_before_unpickling(items, monkeypatch):
    first, second = (cache.CaseCache().get_entry(items[0], settings) for settings in "ab")
    assert first.write("1234") and second.write("5678") and first.read() == "1234"
    first_path, second_path = (e.directory.path / f"{e.key}.entry" for e in (first, second))
    shutil.copy(first_path, second_path)
    first_path.write_bytes(first_path.read_bytes().replace(b"1234", b"1235"))
    monkeypatch.setattr(cache.pickle, "loads", lambda payload: pytest.fail("unpickled a corrupt entry"))
    assert first.read() is None and second.read() is None


@pytest.mark.parametrize("max_gb", ["50", "0"])
def test_cache_removes_entries_of_previous_format(cache_dir, monkeypatch, max_gb):
    monkeypatch.setenv("MONAI_EXT_CACHE_GB", max_gb)
    cache_dir.mkdir(mode=0o700, parents=True)
    for name in ("0123.cached", ".partial-89ab-4567.cached", "notes.txt"):
        (cache_dir / name).write_text("content")
    check_data([], ORGANS)
    assert [path.name for path in cache_dir.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("home", [None, "missing"])
def test_cache_works_without_passwd_entry_or_home(items, read_paths, tmp_path, monkeypatch, home):
    for name in ("MONAI_EXT_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    if home:
        monkeypatch.setenv("HOME", str(tmp_path / home))
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for _ in range(2):
        load_cases(items)
    assert len(read_paths) == 3
    assert (tmp_path / f"monai_ext_cases_{os.geteuid()}").stat().st_mode & 0o777 == 0o700


def test_cache_ignores_directory_writable_by_others(items, cache_dir, read_paths):
    load_cases(items)
    cache_dir.chmod(0o777)
    load_cases(items)
    assert len(read_paths) == 6


@pytest.mark.parametrize("disk", ["full", "no directory"])
def test_cache_falls_back_to_bounded_memory(items, uncached_samples, cache_dir, disk, monkeypatch, caplog):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if disk == "full":
        monkeypatch.setattr(os, "fsync", raise_disk_full)
    else:
        cache_dir.parent.write_text("a file")
    monkeypatch.setattr(loaders, "MAX_UNCACHED_BYTES", 1)
    monkeypatch.setattr(loaders, "MAX_READER_THREADS", 1)
    monkeypatch.setattr(loaders.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(loaders.logger, "disabled", False)
    assert torch.equal(get_samples(load_cases(items)), uncached_samples)
    assert "2 cases fit neither in memory nor in the cache" in caplog.text
    assert not list(cache_dir.glob("*"))


def test_cache_evicts_by_size_and_age(items, cache_dir, read_paths, monkeypatch):
    def get_cache_size():
        return sum(path.stat().st_size for path in cache_dir.iterdir())

    load_cases(items)
    limit, unmanaged_path = get_cache_size() * 1.1, cache_dir / "notes.txt"
    unmanaged_path.touch()
    monkeypatch.setenv("MONAI_EXT_CACHE_GB", f"{limit / 1e9:.9f}")
    for _ in range(2):
        load_cases(items, window=(0, 100))
    assert get_cache_size() <= limit and len(read_paths) == 6

    for path in cache_dir.iterdir():
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    check_data([], ORGANS)
    assert list(cache_dir.iterdir()) == [unmanaged_path]


def test_cache_does_not_evict_current_dataset(items, uncached_samples, cache_dir, monkeypatch):
    load_cases(items[:1])
    one_case = sum(path.stat().st_size for path in cache_dir.iterdir())
    monkeypatch.setenv("MONAI_EXT_CACHE_GB", f"{1.5 * one_case / 1e9:.9f}")
    monkeypatch.setattr(loaders, "MAX_UNCACHED_BYTES", 0)
    monkeypatch.setattr(loaders, "MAX_READER_THREADS", 1)
    dataset = load_cases(items)
    assert torch.equal(get_samples(dataset), uncached_samples)
    assert [case.entry.exists() for case in dataset.cases] == [True, False, False]


def test_cache_supports_concurrent_loads(items, uncached_samples):
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(load_cases, [items] * 3))
    assert all(torch.equal(get_samples(dataset), uncached_samples) for dataset in datasets)

"""Packing a run, and getting it back through MONAI's own download and load."""

import hashlib
import json
import shutil
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch

from monai_ext import BUNDLES_DIR, Segmenter
from monai_ext.cli.main import main
from monai_ext.errors import InputError
from tests.ecosystem.builders import copy_narrow_bundle, edit_json, write_random_weights
from tests.runs import run_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def evaluated_run(phantom_run, tmp_path_factory):
    """An evaluated run, with the files that MONAI Label adds."""
    run = shutil.copytree(phantom_run, tmp_path_factory.mktemp("used") / "run")
    run_config(run, "evaluate")
    (run / "configs" / "monailabel_train.json").write_text('{"data": "phantom_0001"}')
    shutil.copyfile(run / "models" / "model.pt", run / "models" / "model_before_run.pt")
    return run


@pytest.fixture(scope="module")
def release(evaluated_run, tmp_path_factory):
    output_dir = tmp_path_factory.mktemp("release")
    assert main(["pack", str(evaluated_run), str(output_dir), "--name", "mine", "--version", "1.2.0"]) == 0
    return output_dir


@pytest.fixture
def downloads(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=release)) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/mine_v1.2.0.zip"
            monai.bundle.download(name="mine", url=url, bundle_dir=tmp_path / "zoo", progress=False)
        finally:
            server.shutdown()
    return tmp_path / "zoo"


def read_zip(archive):
    with zipfile.ZipFile(archive) as packed:
        return {name: packed.read(name) for name in packed.namelist()}


def test_downloaded_bundle_loads_and_segments_like_its_run(downloads, phantom_run, phantom_dir, tmp_path):
    network = monai.bundle.load("mine", bundle_dir=downloads, device="cpu")
    trained = torch.load(phantom_run / "models" / "model.pt")
    torch.testing.assert_close(network.state_dict(), trained, check_dtype=False, rtol=0, atol=0)

    scan = min((phantom_dir / "imagesTr").iterdir())
    run_config(downloads / "mine", "inference", dataset_dir=str(scan), output_dir="mask.nii.gz")
    expected = Segmenter(phantom_run)(scan).mask.array
    assert expected.any()
    np.testing.assert_array_equal(nib.load(tmp_path / "mask.nii.gz").dataobj, expected)


def test_downloaded_bundle_trains(downloads, phantom_dir, tmp_path):
    run_config(downloads / "mine", "train", dataset_dir=str(phantom_dir), output_dir="again", epochs=1)
    assert json.loads((tmp_path / "again" / "summary.json").read_text())["finished"]


def test_load_rejects_mismatched_weights(downloads, tmp_path):
    weights = downloads / "mine" / "models" / "model.pt"
    torch.save({"model": torch.load(weights)}, weights)
    with pytest.raises(InputError, match="not monai_ext weights"):
        monai.bundle.load("mine", bundle_dir=downloads)

    write_random_weights(copy_narrow_bundle("unet", tmp_path / "other"))
    shutil.copyfile(tmp_path / "other" / "models" / "model.pt", weights)
    with pytest.raises(InputError, match="trained with architecture"):
        monai.bundle.load("mine", bundle_dir=downloads)


def test_packed_run_contains_no_dataset_details(release, evaluated_run, phantom_dir):
    files = read_zip(release / "mine_v1.2.0.zip")
    stock = BUNDLES_DIR / "unet"
    expected = {f"mine/configs/{path.name}" for path in (stock / "configs").iterdir()}
    assert set(files) == expected | {"mine/LICENSE", "mine/docs/README.md", "mine/models/model.pt"}

    cases = [
        name for names in json.loads((evaluated_run / "split.json").read_text()).values() for name in names
    ]
    assert str(phantom_dir) in (evaluated_run / "configs" / "train.json").read_text()
    for private in (str(phantom_dir.parent), str(BUNDLES_DIR), *cases):
        assert not [name for name, content in files.items() if private.encode() in content]


def test_checksum_and_hub_directory_match_zip(release, evaluated_run, tmp_path):
    archive = release / "mine_v1.2.0.zip"
    line = f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  mine_v1.2.0.zip\n"
    assert (release / "mine_v1.2.0.zip.sha256").read_text() == line
    for name, content in read_zip(archive).items():
        assert (release / "mine_v1.2.0" / name.removeprefix("mine/")).read_bytes() == content
    assert (release / "mine_v1.2.0" / "README.md").read_text().startswith("---\nlicense: apache-2.0\n")
    metadata = json.loads(read_zip(archive)["mine/configs/metadata.json"])
    assert (metadata["name"], metadata["version"]) == ("mine", "1.2.0")
    assert "1.2.0" in metadata["changelog"]

    assert main(["pack", str(evaluated_run), str(tmp_path), "--name", "mine", "--version", "1.2.0"]) == 0
    assert (tmp_path / "mine_v1.2.0.zip.sha256").read_text() == line


def test_catalog_bundle_is_packed_unchanged(tmp_path):
    assert main(["pack", "attunet", str(tmp_path)]) == 0
    (archive,) = tmp_path.glob("attunet_v*.zip")
    for name, content in read_zip(archive).items():
        assert (BUNDLES_DIR / name).read_bytes() == content


@pytest.mark.parametrize("path", ["/home/a/w.pt", "~/w.pt", "C:\\a\\w.pt", "$str('/home/a/w.pt')"])
def test_pack_rejects_absolute_path(tmp_path, capsys, path):
    bundle = copy_narrow_bundle("unet", tmp_path / "edited")
    edit_json(bundle / "configs" / "inference.json", weights=path)
    assert main(["pack", str(bundle), str(tmp_path / "out")]) == 2
    assert "inference.json: weights contains an absolute path" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--name", "mine", "--version", "1.2.0"], "exists already"),
        (["--name", "../mine"], "cannot name a bundle"),
        (["--version", "new"], "not a version"),
    ],
)
def test_pack_rejects_invalid_arguments_and_changes_nothing(release, capsys, flags, message):
    before = {path: path.stat().st_mtime_ns for path in release.rglob("*")}
    assert main(["pack", "unet", str(release), *flags]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in release.rglob("*")} == before


def test_pack_rejects_unfinished_run(phantom_run, tmp_path, capsys):
    run = shutil.copytree(phantom_run, tmp_path / "run", ignore=shutil.ignore_patterns("summary.json"))
    assert main(["pack", str(run), str(tmp_path / "out")]) == 2
    assert "has not finished" in capsys.readouterr().err


def test_copy_fills_the_working_directory_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inode = tmp_path.stat().st_ino
    assert main(["copy", "unet", "."]) == 0
    assert Path.cwd().stat().st_ino == inode
    assert {path.name for path in Path().iterdir()} == {"LICENSE", "configs", "docs", "models"}
    assert Path("models/model.pt").read_bytes() == (BUNDLES_DIR / "unet/models/model.pt").read_bytes()

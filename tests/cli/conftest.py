import pytest

from monai_ext.cli.main import main
from monai_ext.datasets.phantoms import make_phantom
from tests.io.builders import save_nifti


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(100, spacing=(5.0, 5.5, 8.0))[0]


@pytest.fixture
def segment(phantom, phantom_run, tmp_path, monkeypatch, capfd):
    """Return a function that runs `segment` beside in/{a,b}.nii.gz and returns exit code, stdout, stderr."""
    monkeypatch.chdir(tmp_path)
    save_nifti(tmp_path / "in/a.nii.gz", phantom.array, phantom.affine)
    save_nifti(tmp_path / "in/b.nii.gz", phantom.array[:, :, 3:], phantom.affine)

    def run_segment(*argv, bundle=phantom_run):
        capfd.readouterr()
        return main(["segment", *argv, "--bundle", str(bundle)]), *capfd.readouterr()

    return run_segment

"""Training, segmenting and evaluating on MRI, on several channels, and with lesions as classes."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_ext import Segmenter
from monai_ext.cli.main import main
from monai_ext.errors import InputError
from monai_ext.io.tables import read_csv
from monai_ext.networks.weights import read_metadata
from monai_ext.organs import ORGANS
from tests.runs import TINY, run_config

pytestmark = pytest.mark.slow

FAST = {"features": [8, 16], "learning_rate": 0.02, "val_interval": 1000, "grid": 32}
LESION_CENTERS = [(10, 10, 8), (26, 12, 14), (18, 26, 8)]


def save_image(array, spacing, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, np.diag([*spacing, 1.0])), path)


def get_subdirectory_suffix(index):
    return "Ts" if index == 0 else "Tr"


@pytest.fixture(scope="module")
def brain_dir(tmp_path_factory):
    """Return a Decathlon dataset of nilearn's T1 template at 4 mm, in several poses and intensity scales."""
    if (spec := find_spec("nilearn")) is None:
        pytest.skip("needs nilearn's brain template")
    data_dir = Path(spec.origin).parent / "datasets/data"
    t1, gray, white = (
        nib.load(data_dir / f"mni_icbm152_{name}_tal_nlin_sym_09a_converted.nii.gz").get_fdata()[
            ::2, ::2, ::2
        ]
        for name in ("t1", "gm", "wm")
    )
    tissues = np.select([gray > gray.max() / 2, white > white.max() / 2], [1, 2]).astype(np.uint8)
    directory, rng, shape = tmp_path_factory.mktemp("brain"), np.random.default_rng(0), (44, 52, 44)
    entries = {"Tr": [], "Ts": []}
    for index in range(6):
        matrix = 2 * Rotation.from_euler("xyz", rng.normal(0, 6, 3), degrees=True).as_matrix()
        offset = (t1.shape - matrix @ shape) / 2 + rng.normal(0, 3, 3)
        image, label = (
            ndimage.affine_transform(array, matrix, offset, shape, order=0) for array in (t1, tissues)
        )
        suffix = get_subdirectory_suffix(index)
        entry = {
            "image": f"images{suffix}/brain{index}.nii.gz",
            "label": f"labels{suffix}/brain{index}.nii.gz",
        }
        save_image(np.float32(image * 10.0 ** (3 - index)), (4, 4, 4), directory / entry["image"])
        save_image(label, (4, 4, 4), directory / entry["label"])
        entries[suffix].append(entry)
    labels = {"0": "background", "1": "gray matter", "2": "white matter"}
    description = {
        "modality": {"0": "MRI"},
        "labels": labels,
        "training": entries["Tr"],
        "test": entries["Ts"],
    }
    (directory / "dataset.json").write_text(json.dumps(description))
    return directory


@pytest.fixture(scope="module")
def lesion_dir(tmp_path_factory):
    """Return an nnU-Net dataset in which only the second channel shows a gland's three unequal tumors."""
    directory, rng = tmp_path_factory.mktemp("lesions"), np.random.default_rng(0)
    for index in range(5):
        label = np.zeros((36, 36, 22), np.uint8)
        label[4:32, 4:32, 3:19] = 1
        for center, radius in zip(LESION_CENTERS, rng.permutation([2, 2, 4]), strict=True):
            label[tuple(slice(position - radius, position + radius) for position in center)] = 2
        suffix = get_subdirectory_suffix(index)
        for channel, mask in enumerate((label > 0, label == 2)):
            image = np.float32(rng.normal(100 + 900 * mask, 30))
            save_image(image, (1, 1, 1.5), directory / f"images{suffix}/case{index}_000{channel}.nii.gz")
        save_image(label, (1, 1, 1.5), directory / f"labels{suffix}/case{index}.nii.gz")
    labels = {"background": 0, "gland": 1, "tumor": 2}
    (directory / "dataset.json").write_text(
        json.dumps({"channel_names": {"0": "T2", "1": "DWI"}, "labels": labels})
    )
    return directory


def read_test_dice(run):
    run_config(run, "evaluate")
    return {row["organ"]: float(row["dice"]) for row in read_csv(run / "eval/scores.csv")}


def test_brain_mri_is_checked_trained_segmented_and_evaluated(brain_dir, tmp_path):
    run = tmp_path / "run"
    assert main(["check", str(brain_dir), "--output_dir", str(tmp_path / "check")]) == 0
    run_config("unet_tsol", "train", dataset_dir=str(brain_dir), output_dir=str(run), epochs=40, **FAST)
    metadata = read_metadata(run / "models/model.pt")
    assert (metadata.organs, metadata.channels) == (["gray_matter", "white_matter"], ["MRI"])
    assert (metadata.grid, metadata.spacing) == ([32, 32, 32], [4, 4, 4])
    assert min(read_test_dice(run).values()) > 0.75

    result = Segmenter(run)(brain_dir / "imagesTs/brain0.nii.gz")
    assert np.array_equal(result.mask.array, nib.load(run / "eval/masks/brain0.nii.gz").dataobj)
    assert [row["mean_hu"] for row in result.table] == [None, None]


def test_two_channels_keep_every_tumor(lesion_dir, tmp_path):
    run, results = tmp_path / "run", tmp_path / "results"
    settings = {"dataset_dir": str(lesion_dir), "output_dir": str(run), "epochs": 20, **FAST}
    run_config("unet", "train", **settings)
    assert read_metadata(run / "models/model.pt").multi_component == ["tumor"]
    assert min(read_test_dice(run).values()) > 0.8

    command = ["segment", str(lesion_dir / "imagesTs"), str(results), "--bundle", str(run)]
    assert main(command) == 0
    mask_image = nib.load(results / "case0.nii.gz")
    mask = np.asarray(mask_image.dataobj)
    assert ndimage.label(mask == 2)[1] == 3 and all(mask[center] == 2 for center in LESION_CENTERS)
    stacked = nib.concat_images(sorted((lesion_dir / "imagesTs").iterdir()))
    assert np.array_equal(Segmenter(run)(stacked).mask.array, mask)

    mask[:8] = 0
    nib.save(nib.Nifti1Image(mask, mask_image.affine), results / "case0.nii.gz")
    assert main(command) == 0
    volumes = {row["organ"]: float(row["volume_ml"]) for row in read_csv(results / "volumes.csv")}
    assert volumes["gland"] == pytest.approx(1.5e-3 * (mask == 1).sum(), abs=1e-3)

    # Both commands recognize the finished run, and a fine-tuning run inherits its settings.
    run_config("unet", "train", **settings)
    run_config(run, "train", output_dir=str(run))
    tuned = tmp_path / "tuned"
    run_config(
        "unet",
        "train",
        dataset_dir=str(lesion_dir),
        output_dir=str(tuned),
        initial_weights=str(run),
        epochs=1,
        features=[8, 16],
    )
    assert read_metadata(tuned / "models/model.pt") == read_metadata(run / "models/model.pt")


@pytest.mark.parametrize(
    ("bundle", "settings"),
    [
        ("unet2d_complementary", {"features": [4, 8]}),
        (
            "unet_tsd",
            {"network_def": {"_target_": "SegResNet", "in_channels": 2, "out_channels": 3}, "grid": 32},
        ),
    ],
)
def test_other_networks_train_on_two_channels(lesion_dir, tmp_path, bundle, settings):
    run_config(bundle, "train", dataset_dir=str(lesion_dir), output_dir=str(tmp_path), epochs=1, **settings)
    assert Segmenter(tmp_path)(lesion_dir / "imagesTs/case0_0000.nii.gz").mask.array.shape == (36, 36, 22)


def test_ct_weights_reject_mri(brain_dir, tmp_path):
    with pytest.raises(InputError, match="not Hounsfield units"):
        Segmenter("unet")(brain_dir / "imagesTs/brain0.nii.gz")
    with pytest.raises(InputError, match="trained on CT, but the scan has MRI"):
        Segmenter("unet", channels=["MRI"])(brain_dir / "imagesTs/brain0.nii.gz")
    with pytest.raises(InputError, match="channels are MRI, but the config's are CT"):
        run_config("unet", "train", dataset_dir=str(brain_dir), output_dir=str(tmp_path), adapt_to_data=False)


def relabel_phantoms(phantom_dir, directory, labels, get_masks):
    shutil.copytree(phantom_dir, directory)
    for path in directory.glob("labelsT?/*.nii.gz"):
        image, scan = nib.load(path), nib.load(str(path).replace("/labelsT", "/imagesT"))
        masks = get_masks(np.asarray(image.dataobj), np.asarray(scan.dataobj))
        nib.save(
            nib.Nifti1Image(np.select(masks, range(1, len(masks) + 1)).astype(np.uint8), image.affine), path
        )
    description = json.loads((directory / "dataset.json").read_text())
    (directory / "dataset.json").write_text(json.dumps(description | {"labels": labels}))
    return str(directory)


@pytest.mark.parametrize(("adapt_to_data", "added"), [(True, ["cancer"]), (False, [])])
def test_liver_cancer_is_a_class_of_the_abdominal_pipeline(phantom_dir, tmp_path, adapt_to_data, added):
    def get_masks(labels, _):
        is_liver = labels == ORGANS.index("liver") + 1
        return [ndimage.binary_erosion(is_liver, iterations=3), is_liver]

    dataset_dir = relabel_phantoms(phantom_dir, tmp_path / "data", {"1": "cancer", "2": "liver"}, get_masks)
    run = tmp_path / "run"
    run_config(
        "unet", "train", dataset_dir=dataset_dir, output_dir=str(run), adapt_to_data=adapt_to_data, **TINY
    )
    metadata = read_metadata(run / "models/model.pt")
    assert (metadata.trained_organs, metadata.multi_component, metadata.spacing) == (
        ["liver", *added],
        added,
        None,
    )


def test_ct_outside_the_abdomen_gets_its_own_window(phantom_dir, tmp_path):
    dataset_dir = relabel_phantoms(phantom_dir, tmp_path / "data", {"1": "bone"}, lambda _, hu: [hu > 350])
    run_config("unet", "train", dataset_dir=dataset_dir, output_dir=str(tmp_path / "run"), **TINY)
    metadata = read_metadata(tmp_path / "run/models/model.pt")
    assert metadata.organs == metadata.multi_component == ["bone"]
    assert 300 <= metadata.window[0] < 350 < metadata.window[1] and metadata.spacing
    assert Segmenter(tmp_path / "run")(phantom_dir / "imagesTs/phantom005.nii.gz").warnings == []

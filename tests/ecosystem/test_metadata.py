"""The MONAI model zoo's requirements for a bundle's metadata and files."""

import json
import os

import pytest
import torch
from monai.bundle import verify_metadata

from monai_ext import BUNDLES_DIR
from monai_ext.networks.metadata import ModelMetadata
from monai_ext.zoo.catalog import CATALOG

FIELDS = {
    *("schema", "version", "changelog", "monai_version", "pytorch_version", "numpy_version"),
    *("required_packages_version", "name", "task", "description", "authors", "copyright", "data_type"),
    *("image_classes", "intended_use", "references", "supported_apps", "network_data_format"),
}


@pytest.fixture(params=[*CATALOG, pytest.param("run", marks=pytest.mark.slow)])
def bundle(request):
    return BUNDLES_DIR / request.param if request.param in CATALOG else request.getfixturevalue("phantom_run")


@pytest.fixture
def schema(tmp_path):
    """The path of MONAI's schema from MONAI_EXT_SCHEMA, or else of an offline restatement of its rules."""
    if schema_path := os.environ.get("MONAI_EXT_SCHEMA"):
        return schema_path

    def build_object(required, optional):
        return {"type": "object", "required": list(required), "properties": required | optional}

    def map_names(kind, *names):
        return dict.fromkeys(names, kind)

    def build_array(*kinds):
        return {"type": "array", "items": {"type": list(kinds)}}

    text, mapping = {"type": "string"}, {"type": "object"}
    sizes = {"num_channels": {"type": "integer"}, "spatial_shape": build_array("integer", "string")}
    tensor = build_object(
        map_names(text, "type", "format", "dtype") | sizes | {"value_range": build_array("number")},
        {"is_patch_data": {"type": "boolean"}, "channel_def": mapping},
    )
    rules = build_object(
        map_names(text, "schema", "version", "monai_version", "pytorch_version", "numpy_version")
        | map_names(text, "task", "description", "authors", "copyright")
        | {"required_packages_version": mapping}
        | {
            "network_data_format": build_object(
                map_names(mapping | {"additionalProperties": tensor}, "inputs", "outputs"), {}
            )
        },
        map_names(
            text, "data_source", "data_type", "image_classes", "label_classes", "pred_classes", "intended_use"
        )
        | map_names(mapping, "changelog", "eval_metrics", "supported_apps")
        | {"references": build_array("string")},
    )
    (tmp_path / "schema.json").write_text(json.dumps(rules))
    return str(tmp_path / "schema.json")


def read_bundle_metadata(bundle):
    return json.loads((bundle / "configs" / "metadata.json").read_text())


def test_bundle_has_required_fields_and_files(bundle):
    metadata = read_bundle_metadata(bundle)
    assert set(metadata) >= FIELDS
    assert metadata["version"] in metadata["changelog"]
    assert (bundle / "LICENSE").is_file()
    assert (bundle / "docs" / "README.md").is_file()


def test_bundle_passes_verify_metadata(bundle, schema):
    verify_metadata(str(bundle / "configs" / "metadata.json"), filepath=schema)


def test_verify_metadata_rejects_wrong_type(schema, tmp_path):
    metadata = read_bundle_metadata(BUNDLES_DIR / "unet")
    metadata["network_data_format"]["outputs"]["pred"]["num_channels"] = "15"
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="Failed validating"):
        verify_metadata(str(tmp_path / "metadata.json"), filepath=schema)


@pytest.mark.parametrize("name", CATALOG)
def test_metadata_matches_shipped_weights(name):
    weights = BUNDLES_DIR / name / "models" / "model.pt"
    model_metadata, metadata = (
        ModelMetadata.from_tensor(torch.load(weights)["card_bytes"]),
        read_bundle_metadata(BUNDLES_DIR / name),
    )
    assert metadata["network_data_format"]["inputs"]["image"]["spatial_shape"] == model_metadata.grid
    assert metadata["trained_organs"] == model_metadata.trained_organs
    assert weights.stat().st_size <= 6 * 10**6

import json

from monai_ext.study.design import read_design, write_design

STORED_DESIGN = {
    "format_version": 1,
    "dataset_dir": "/data",
    "preset": "default",
    "recipe": "ours",
    "protocol": "native",
    "settings": {"grid": 32},
    "search": {"keep": ["best", "last"]},
    "folds": 5,
    "seeds": {"unet": [0, 1]},
    "digests": {"unet": "0123456789abcdef"},
}


def test_design_round_trips_with_stored_field_names(tmp_path):
    path = tmp_path / "study.json"
    path.write_text(json.dumps(STORED_DESIGN))
    design = read_design(tmp_path)
    assert (design.folds, design.config_digests) == (5, {"unet": "0123456789abcdef"})
    path.unlink()
    write_design(design, tmp_path)
    assert json.loads(path.read_text()) == STORED_DESIGN

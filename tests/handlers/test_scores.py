from types import SimpleNamespace

import numpy as np
import torch
from monai.data import Dataset

from monai_ext.datasets import PrefetchLoader
from monai_ext.engines import ScanEvaluator
from monai_ext.handlers.scores import ScoreWriter
from monai_ext.metrics.files import read_scores
from monai_ext.transforms.io import ReadCased, WindowScand
from monai_ext.transforms.post import RestoreMaskd
from monai_ext.transforms.resample import make_meta_tensor
from tests.datasets import builders as b


def test_score_writer_paper_protocol_scores_on_the_network_grid(tmp_path):
    # The liver is the whole box: 8 x 9 x 5 voxels of 2 x 3 x 5 mm, from voxel (14, 3, 6).
    item = b.save_pair(tmp_path / "a.nii", tmp_path / "b.nii", ids=(0, 0, 0, 0, 0, 1, 0, 0))
    case = WindowScand((-125, 275))(ReadCased(["liver"], given_boxes=True)(item))
    spacing = np.array([16, 27, 25]) / 144
    affine = np.diag([*spacing, 1])
    affine[:3, 3] = (b.AFFINE @ [13.5, 2.5, 5.5, 1])[:3] + spacing / 2
    # The network misses the lowest 12 of its 144 slices, which is under half of one of the scan's.
    liver = (torch.arange(144) >= 12).float().expand(144, 144, 144)
    network = torch.nn.Module()
    network.metadata = SimpleNamespace(organs=["liver"])
    ScanEvaluator(
        "cpu",
        PrefetchLoader(Dataset([item], lambda _: case)),
        network,
        lambda *_: make_meta_tensor(torch.stack([1 - liver, liver])[None], affine),
        RestoreMaskd(),
        [ScoreWriter(tmp_path / "out", "paper")],
    ).run()
    (row,) = read_scores(tmp_path / "out/scores.csv")
    assert row["recall"] == round(132 / 144, 6) and row["precision"] == 1

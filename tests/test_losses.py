from math import log

import pytest
import torch
from monai.losses import DiceCELoss

from monai_ext.losses import MultiTaskLoss


def build_row(*values):
    """Build a batch of one 1 x n image from each voxel's channels."""
    return torch.tensor(values, dtype=torch.float32).T[None, :, None]


# Two voxels: background at 0.8, and the organ at 0.6.
LOGITS = build_row([0.8, 0.2], [0.4, 0.6]).log()
TARGETS = {"label": build_row([0], [1]), "annotated": torch.tensor([[True]])}
DICE = 1 - (2 * 0.8 / (0.64 + 0.16 + 1) + 2 * 0.6 / (0.04 + 0.36 + 1)) / 2
CROSS_ENTROPY = -(log(0.8) + log(0.6)) / 2


def test_loss_adds_weighted_boundary_term_to_squared_dice():
    loss = MultiTaskLoss({"boundary": 1.5}, cross_entropy_weight=0)
    terms = loss(
        {"organs": LOGITS, "boundary": build_row([0.25], [0.9]).logit()},
        TARGETS | {"boundary": build_row([0], [1])},
    )
    boundary = -(log(0.75) + log(0.9)) / 2
    assert terms["organs"].item() == pytest.approx(DICE, abs=1e-4)
    assert terms["loss"].item() == pytest.approx(DICE + 1.5 * boundary, abs=1e-4)


def test_loss_accepts_tensors_and_custom_keys():
    plain = MultiTaskLoss()(LOGITS, TARGETS["label"])
    keyed = MultiTaskLoss(label_key="seg")({"organs": LOGITS}, {"seg": TARGETS["label"]})
    assert plain["loss"].item() == keyed["loss"].item() == pytest.approx(DICE + CROSS_ENTROPY, abs=1e-4)


def test_loss_sums_organ_contour_and_distance_terms():
    outputs = {"organs": LOGITS, "contour": LOGITS, "distance": build_row([0.1], [0.7])}
    terms = MultiTaskLoss({})(
        outputs, TARGETS | {"contour": build_row([0], [1]), "distance": build_row([0], [1])}
    )
    assert terms["loss"].item() == pytest.approx(2 * (DICE + CROSS_ENTROPY) + (0.01 + 0.09) / 2, abs=1e-4)


def test_loss_computes_dice_per_scan():
    labels = torch.zeros(2, 1, 100, 100)
    labels[0, :, :50], labels[1, :, 0, :10] = 1, 1
    predicted = labels * torch.tensor([1, 0])[:, None, None, None]
    outputs, targets = (
        {"organs": 30 * torch.cat([1 - predicted, predicted], 1)},
        {"label": labels, "annotated": torch.ones(2, 1)},
    )
    per_scan, pooled = (
        MultiTaskLoss({}, 1, 0, flag)(outputs, targets)["loss"].item() for flag in (True, False)
    )
    assert per_scan == pytest.approx(0.25, abs=1e-3) and pooled < 0.002


def test_loss_marginalizes_unannotated_organs():
    # The same voxels, but most of their "background" is believed to be a second organ.
    logits = build_row([0.1, 0.2, 0.7], [0.1, 0.6, 0.3]).log()
    loss = MultiTaskLoss({})
    unannotated = loss({"organs": logits}, TARGETS | {"annotated": torch.tensor([[True, False]])})
    absent = loss({"organs": logits}, TARGETS | {"annotated": torch.tensor([[True, True]])})
    assert unannotated["loss"].item() == pytest.approx(DICE + CROSS_ENTROPY, abs=1e-4)
    assert absent["loss"] > unannotated["loss"] + 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_loss_is_float32_for_half_precision_logits(dtype):
    logits = torch.tensor([3.0, 0.0])[None, :, None, None].expand(1, 2, 512, 512).to(dtype)
    loss = MultiTaskLoss({}, dice_weight=0)(
        {"organs": logits}, TARGETS | {"label": torch.zeros(1, 1, 512, 512)}
    )
    assert loss["loss"].dtype == torch.float32
    assert loss["loss"].item() == pytest.approx(0.048587, abs=1e-5)


def test_stock_loss_replaces_only_the_organ_term():
    outputs = {"organs": build_row([0, log(3)]), "boundary": build_row([0])}
    targets = {"label": build_row([1]), "boundary": build_row([1])}
    terms = MultiTaskLoss({"boundary": 2}, organ_loss=torch.nn.CrossEntropyLoss())(outputs, targets)
    assert terms["loss"].item() == pytest.approx(-log(3 / 4) + 2 * log(2))


@pytest.mark.parametrize("to_onehot_y", [True, False])
def test_stock_loss_counts_an_unannotated_organ_as_background(to_onehot_y):
    stock_loss = DiceCELoss(to_onehot_y=to_onehot_y, softmax=True, include_background=False)
    targets = {"label": build_row([0], [2]), "annotated": torch.tensor([[False, True]])}
    # Probabilities (1, 7, 2) / 10 and (1, 1, 8) / 10. The marginal ones are 0.8 for both true labels.
    logits = build_row([0, log(7), log(2)], [0, 0, log(8)]).requires_grad_()
    loss = MultiTaskLoss(organ_loss=stock_loss)(logits, targets)["loss"]
    assert loss.item() == pytest.approx(-log(0.8) + (1 - 2 * 0.8 / 2) / 2, abs=1e-4)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()

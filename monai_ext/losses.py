"""The papers' losses, computed in float32. A head, its target and its loss term share one name."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from monai_ext.errors import InputError
from monai_ext.networks.organ_net import SUPPRESSED_LOGIT

__all__ = ["MultiTaskLoss"]

DICE_SMOOTHING = 1e-5


def compute_dice_ce_terms(
    logits: Tensor, labels: Tensor, annotated: Tensor | None = None, per_scan: bool = False
) -> tuple[Tensor, Tensor]:
    """Compute the Dice loss, with squared terms and the background as a class, and the cross-entropy.

    Args:
        logits: shape (batch, classes, *spatial).
        labels: class ids of shape (batch, 1, *spatial).
        annotated: flags of shape (batch, classes - 1). Where an organ is not annotated, label 0 means
            "background or that organ", so its probability is added to the background's (a marginal loss).
        per_scan: give each batch item a Dice term for every annotated class, as the 3D paper does.
            Otherwise the batch is pooled, and only the classes present in it have a term.
    """
    batch_size, class_count = logits.shape[:2]
    probabilities = logits.float().flatten(2).softmax(1)
    is_annotated = probabilities.new_ones(batch_size, class_count)
    if annotated is not None:
        is_annotated[:, 1:] = annotated
        marginalization = torch.diag_embed(is_annotated)
        marginalization[:, 0] += 1 - is_annotated
        probabilities = marginalization @ probabilities
    one_hot = torch.zeros_like(probabilities).scatter_(1, labels.flatten(2).long(), 1.0)
    intersection = probabilities * one_hot
    axes = (2,) if per_scan else (0, 2)
    denominator = (probabilities.square() + one_hot).sum(axes)
    dice = (2 * intersection.sum(axes) + DICE_SMOOTHING) / (denominator + DICE_SMOOTHING)
    # An organ outside the crop has no Dice to improve; its term would only add noise.
    weights = is_annotated if per_scan else is_annotated.amax(0) * one_hot.amax((0, 2))
    dice_loss = 1 - ((dice * weights).sum(-1) / weights.sum(-1)).mean()
    return dice_loss, -(intersection.sum(1) + 1e-30).log().mean()


def merge_unannotated_logits(logits: Tensor, annotated: Tensor) -> Tensor:
    """Return logits whose softmax has the probability of every unannotated organ in the background.

    Args:
        logits: shape (batch, classes, *spatial).
        annotated: flags of shape (batch, classes - 1).
    """
    is_annotated = annotated.bool().view(*annotated.shape, *[1] * (logits.dim() - 2))
    background, organs = logits[:, :1], logits[:, 1:]
    merged = torch.cat([background, organs.masked_fill(is_annotated, -torch.inf)], 1).logsumexp(1, True)
    return torch.cat([merged, organs.masked_fill(~is_annotated, SUPPRESSED_LOGIT)], 1)


def compute_stock_loss(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, labels: Tensor) -> Tensor:
    """Call `loss` with `labels`, (batch, 1, *spatial), in the form that it takes, and return its mean."""
    labels, one_hot_flags = labels.long(), [m.to_onehot_y for m in _list_parts(loss, "to_onehot_y")]
    if isinstance(loss, nn.CrossEntropyLoss):
        labels = labels[:, 0]
    elif one_hot_flags and not any(one_hot_flags):
        labels = torch.zeros_like(logits).scatter_(1, labels, 1.0)
    return loss(logits, labels).mean()


def _list_parts(loss: Callable, attribute: str) -> list[nn.Module]:
    """Return `loss` and the losses within it that have `attribute`."""
    return [m for m in loss.modules() if hasattr(m, attribute)] if isinstance(loss, nn.Module) else []


def compute_contour_loss(logits: Tensor, contour: Tensor) -> Tensor:
    dice_loss, cross_entropy = compute_dice_ce_terms(logits, contour)
    return dice_loss + cross_entropy


AUXILIARY_TERMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "boundary": nn.functional.binary_cross_entropy_with_logits,
    "contour": compute_contour_loss,
    "distance": nn.functional.mse_loss,
}


class MultiTaskLoss(nn.Module):
    """The organ loss plus each auxiliary head's term times its weight (the 3D paper's lambda).

    Args:
        head_weights: by head name. A head that is not listed has weight 1.
        dice_weight, cross_entropy_weight: of the two parts of the organ loss.
        dice_per_scan: give each item of a batch its own Dice terms, as the 3D paper does.
        label_key: key of the label map in `targets`.
        annotated_key: key of the optional (batch, organs) flags. False excludes that organ of that item.
        locator_label_key: key of the label map for the localizer's output, "locator", if there is one.
        organ_loss: a stock loss of the organ logits and the labels, which replaces the organ term. The
            localizer keeps Dice and cross-entropy.
    """

    def __init__(
        self,
        head_weights: Mapping[str, float] | None = None,
        dice_weight: float = 1.0,
        cross_entropy_weight: float = 1.0,
        dice_per_scan: bool = False,
        label_key: str = "label",
        annotated_key: str = "annotated",
        locator_label_key: str = "overview_label",
        organ_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        if organ_loss is not None and any(
            not (part.softmax or part.sigmoid or part.other_act)
            for part in _list_parts(organ_loss, "other_act")
        ):
            raise InputError(f'{type(organ_loss).__name__} receives logits, so it needs "softmax": true.')
        self.organ_loss = organ_loss
        self.head_weights = dict(head_weights or {})
        self.dice_weight, self.cross_entropy_weight = dice_weight, cross_entropy_weight
        self.dice_per_scan = dice_per_scan
        self.label_key, self.locator_label_key = label_key, locator_label_key
        self.annotated_key = annotated_key

    def forward(
        self, outputs: Mapping[str, Tensor] | Tensor, targets: Mapping[str, Tensor] | Tensor
    ) -> dict[str, Tensor]:
        """Return each unweighted term under its head's name, and their weighted sum as "loss".

        Args:
            outputs: what `OrganNet.forward_heads` returns, or only the (batch, 1 + organs, *spatial) logits.
            targets: a batch with the label map, (batch, 1, *spatial), and each auxiliary head's target from
                `AddTargetsd`; or only the label map.
        """
        outputs = {"organs": outputs} if isinstance(outputs, Tensor) else outputs
        targets = {self.label_key: targets} if isinstance(targets, Tensor) else targets
        terms = {}
        for head, output in outputs.items():
            if head in AUXILIARY_TERMS:
                terms[head] = AUXILIARY_TERMS[head](output.float(), targets[head].float())
                continue
            if (annotated := targets.get(self.annotated_key)) is not None:
                annotated = annotated.repeat_interleave(len(output) // len(annotated), dim=0)
            labels = targets[self.locator_label_key if head == "locator" else self.label_key]
            if head == "organs" and self.organ_loss is not None:
                logits = (
                    output.float()
                    if annotated is None
                    else merge_unannotated_logits(output.float(), annotated)
                )
                terms[head] = compute_stock_loss(self.organ_loss, logits, labels)
                continue
            dice, cross_entropy = compute_dice_ce_terms(
                output, labels, annotated, self.dice_per_scan and head == "organs"
            )
            terms[head] = self.dice_weight * dice + self.cross_entropy_weight * cross_entropy
        weighted = [self.head_weights.get(head, 1.0) * term for head, term in terms.items()]
        return {"loss": torch.stack(weighted).sum(), **terms}

"""Quality control as a transform, for MONAI Label and Deploy, which run no handlers."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.transforms import MapTransform

from monai_ext.inferers.diagnostics import DIAGNOSTICS_KEY
from monai_ext.results.segmentation import ModelInfo, Segmentation

logger = logging.getLogger(__name__)

# Set in the data dictionary by callers that build a `Segmentation` themselves.
SKIP_QC_KEY = "skip_qc"


class QualityControld(MapTransform):
    """Add the case's status, reason and organ table under "result", and log a case that needs a review.

    MONAI Label sends "result" to the viewer. It is also added to the image's meta, which Deploy forwards.
    """

    def __init__(self) -> None:
        super().__init__("pred")

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if data.get(SKIP_QC_KEY):
            return dict(data)
        metadata = data["probabilities"].meta[DIAGNOSTICS_KEY].metadata
        model = ModelInfo(Path(), metadata.organs, metadata.trained_organs, metadata.organs)
        result = Segmentation(data, None, model)
        if result.reason:
            logger.warning(f"This mask needs a review. {result.reason}")
        summary = {"status": result.status, "reason": result.reason, "organs": result.table}
        data["image"].meta["result"] = summary
        return {**data, "result": summary}

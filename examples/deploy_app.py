"""A MONAI Deploy application, from a CT series to a DICOM SEG.

python examples/deploy_app.py -i DICOM_DIR -o OUTPUT_DIR [-m BUNDLE_DIR]

The SDK's bundle operator segments. Reading and writing are monai_ext's, which reject a series with a
missing slice and accept one whose UIDs an anonymizer removed.
"""

import json
import sys
from pathlib import Path

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Image, IOType, Operator
from monai.deploy.operators import IOMapping, MonaiBundleInferenceOperator

from monai_ext.errors import InputError, plain_input_errors
from monai_ext.io import Volume, read_scan, write_dicom_seg
from monai_ext.zoo import find_bundle


class ReadSeries(Operator):
    def __init__(self, app, series):
        self.series = series
        super().__init__(app, CountCondition(app, 1), name="read")

    def setup(self, spec):
        spec.output("image")

    def compute(self, op_input, op_output, context):
        scan = read_scan(self.series)
        op_output.emit(Image(scan.array, {"affine": scan.affine}), "image")


class WriteSeg(Operator):
    def __init__(self, app, series, organs, path):
        self.series, self.organs, self.path = series, organs, path
        super().__init__(app, name="write")

    def setup(self, spec):
        spec.input("pred")

    def compute(self, op_input, op_output, context):
        pred = op_input.receive("pred")
        # The bundle operator reverses the axes.
        mask = Volume(pred.asnumpy().T, pred.metadata()["original_affine"])
        write_dicom_seg(mask, self.organs, self.series, None, self.path)
        result = pred.metadata().get("result", {})  # Absent for bundles of version 0.2.1.
        print(f"Status: {result.get('status', 'unknown')}. {result.get('reason', '')}")


class AbdominalOrgans(Application):
    def compose(self):
        context = Application.init_app_context(self.argv)
        context.models = None  # The operator then builds the network from the bundle's config.
        bundle = find_bundle(context.args.get("model") or "unet_tsd")
        if (bundle / "models" / "model.ts").exists():
            raise InputError(
                f"{bundle}: the SDK would load models/model.ts instead of model.pt. Move that file."
            )
        if (seg := Path(context.output_path, "organs.dcm")).exists():
            raise InputError(f"{seg}: exists already. Specify another output directory.")
        organs = json.loads((bundle / "configs" / "inference.json").read_bytes())["organs"]

        segment = MonaiBundleInferenceOperator(
            self,
            app_context=context,
            bundle_path=bundle,
            input_mapping=[IOMapping("image", Image, IOType.IN_MEMORY)],
            output_mapping=[IOMapping("pred", Image, IOType.IN_MEMORY)],
            name="segment",
        )
        self.add_flow(ReadSeries(self, context.input_path), segment, {("image", "image")})
        self.add_flow(segment, WriteSeg(self, context.input_path, organs, seg), {("pred", "pred")})


if __name__ == "__main__":
    try:
        with plain_input_errors():
            AbdominalOrgans().run()
    except InputError as error:
        sys.exit(f"error: {error}")

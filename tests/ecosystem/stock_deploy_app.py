"""unet_tsd between the Deploy App SDK's own DICOM operators, as in an existing application."""

from pathlib import Path

from monai.deploy import operators
from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Image, IOType
from monai.deploy.operators.dicom_seg_writer_operator import SegmentDescription
from pydicom.sr.codedict import codes

from monai_ext.organs import ORGANS
from monai_ext.zoo.catalog import find_bundle

SERIES_PORTS = {("study_selected_series_list",) * 2}


class StockApp(Application):
    def compose(self):
        context = Application.init_app_context(self.argv)
        segment_codes = (codes.SCT.AnatomicalStructure, codes.SCT.Organ)
        loader = operators.DICOMDataLoaderOperator(
            self, CountCondition(self, 1), input_folder=Path(context.input_path), name="load"
        )
        selector = operators.DICOMSeriesSelectorOperator(self, name="select")
        stacker = operators.DICOMSeriesToVolumeOperator(self, name="stack")
        segmenter = operators.MonaiBundleInferenceOperator(
            self,
            app_context=context,
            bundle_path=find_bundle("unet_tsd"),
            input_mapping=[operators.IOMapping("image", Image, IOType.IN_MEMORY)],
            output_mapping=[operators.IOMapping("pred", Image, IOType.IN_MEMORY)],
            name="segment",
        )
        writer = operators.DICOMSegmentationWriterOperator(
            self,
            segment_descriptions=[
                SegmentDescription(organ, *segment_codes, "unet_tsd", "1") for organ in ORGANS
            ],
            output_folder=Path(context.output_path),
            name="write",
        )
        self.add_flow(loader, selector, {("dicom_study_list", "dicom_study_list")})
        self.add_flow(selector, stacker, SERIES_PORTS)
        self.add_flow(stacker, segmenter, {("image", "image")})
        self.add_flow(selector, writer, SERIES_PORTS)
        self.add_flow(segmenter, writer, {("pred", "seg_image")})


if __name__ == "__main__":
    StockApp().run()

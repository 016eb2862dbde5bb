"""Group DICOM files into CT series, validate their geometry and decode their pixel data."""

import gzip

import nibabel as nib
import numpy as np

from monai_ext.io.tables import read_csv


def read_directory_bytes(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_uncompressed(path):
    """Return the decompressed bytes, because equal content can compress to different bytes."""
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def read_voxels(path):
    return np.asarray(nib.load(path).dataobj)


def read_cases_table(directory="out"):
    return {row["case"]: row for row in read_csv(f"{directory}/cases.csv")}

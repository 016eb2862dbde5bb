"""Segment a scan from Python: python examples/python_call.py SCAN MASK.nii.gz [BUNDLE]"""

import sys

from monai_ext import Segmenter

scan, mask, *bundle = sys.argv[1:]

segment = Segmenter(*bundle)  # loads the weights once, for any number of scans
result = segment(scan)
result.save(mask)
for row in result.table:
    print(row["organ"], row["volume_ml"], row["status"])
print(result.status, result.reason)

"""`python -m monai_ext`."""

import sys

from monai_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main())

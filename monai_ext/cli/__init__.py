"""The command line: `python -m monai_ext COMMAND`."""

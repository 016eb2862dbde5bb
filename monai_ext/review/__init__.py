"""The viewer of the `review` command. This package imports neither torch nor MONAI."""

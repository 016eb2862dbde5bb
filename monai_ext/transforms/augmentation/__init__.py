"""Random transforms for training. They run on the device that holds the case."""

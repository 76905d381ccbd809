"""The training, validation and test rows of a run."""

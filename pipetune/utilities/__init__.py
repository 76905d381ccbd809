"""Options, config files, flags, the run folder and errors. Nothing here imports TensorFlow."""

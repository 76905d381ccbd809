"""The back end for stock TensorFlow: CPUs, and GPUs as well."""

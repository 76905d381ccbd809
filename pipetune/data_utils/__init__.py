"""Readers, tokenising, packing and batch arithmetic. Nothing here imports TensorFlow."""

"""Blocks and update rules as TensorFlow graphs."""

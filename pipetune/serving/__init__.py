"""Applies a fine-tuned model: `predict` and `evaluate`."""

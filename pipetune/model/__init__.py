"""Layers, the functional builder, Hugging Face names and stages. Nothing here knows a device."""

"""Stored formats: settings and tensors to `Quantized`, and back. Nothing here knows a model."""

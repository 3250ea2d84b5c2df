"""Whole models for inference. Only `load` and `save` import transformers."""

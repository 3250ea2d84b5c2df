"""Modules with frozen 8-bit weights, in plain torch.nn."""

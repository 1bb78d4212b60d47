"""Copies, digests and samples of tensors."""

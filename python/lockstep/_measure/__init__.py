"""Copies, digests, samples and sums of tensors."""

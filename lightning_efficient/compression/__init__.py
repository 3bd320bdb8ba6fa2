"""Threshold-sparsified exchange of gradients or of weight updates, with error feedback."""

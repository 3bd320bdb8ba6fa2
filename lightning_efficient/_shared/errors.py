"""Errors that more than one feature raises."""


class LossScaleError(RuntimeError):
    """More steps in a row were skipped than ``max_consecutive_skips`` allows."""

"""FlagGems' registrar for its precision check."""

__all__ = ["PrecisionCheckRegister"]


class PrecisionCheckRegister:
    """`enable` accepts it as `registrar`. It adds nothing: `logging_utils.enable_precision_check` sees every call."""

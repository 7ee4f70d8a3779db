"""What this machine offers."""

from functools import cache


@cache
def cpu_count() -> int:
    """Cores that this process may use, given its affinity and its container's quota."""
    import joblib

    return joblib.cpu_count()

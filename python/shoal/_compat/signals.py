"""Python's table of signal handlers."""

import _signal  # type: ignore[import-not-found]
import signal


def handled_signals() -> list[int]:
    """Those with a Python handler. `signal.getsignal` is slower, as it makes enums."""
    return [number for number in range(1, signal.NSIG) if callable(_signal.getsignal(number))]

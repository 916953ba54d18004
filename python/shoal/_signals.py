"""Keeps signal handlers out of work that must not be left half done."""

from contextlib import AbstractContextManager

from shoal._compat.signals import handled_signals
from shoal._library import core


def deferred_signals() -> AbstractContextManager[None]:
    """Holds back Python's signal handlers, and so KeyboardInterrupt, until the block ends.

    Blocks nest, and the outermost runs the handlers. Off the main thread it does nothing. Ctrl-C
    still ends a wait of Shoal's that is deadlocked or has lasted 10 s. A signal with no Python
    handler, such as SIGTERM by default, acts at once.
    """
    block: AbstractContextManager[None] = core.DeferredSignals(handled_signals())
    return block

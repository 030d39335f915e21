"""The calls of ckpt.h, for Python. Copy this file beside the program."""

import contextlib
import ctypes

OK, RESTARTED, UNAVAILABLE, FAILED = 0, 1, -1, -2

_request = getattr(ctypes.CDLL(None), "ckpt_request_v1", lambda request: UNAVAILABLE)


def checkpoint():
    """Take a checkpoint of the whole job, and wait for it. One rank's call is enough."""
    return _request(1)


@contextlib.contextmanager
def hold():
    """Hold the whole job's checkpoints off during a `with` block, which is given the outcome."""
    outcome = _request(2)
    try:
        yield outcome
    finally:
        if outcome == OK:
            _request(3)

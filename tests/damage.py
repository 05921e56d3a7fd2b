"""Tells a refusal of damaged data from a crash on it."""

import tritonexec as tx
from tritonexec.utils.reporting import InternalError


def unless_refused(read, *arguments):
    """What `read` gives, or None if a check refuses the data. A crash fails the test, even if wrapped."""
    try:
        return read(*arguments)
    except InternalError:
        raise
    except tx.Error as error:
        cause = error.__cause__
        assert not isinstance(cause, AssertionError | AttributeError | LookupError | TypeError), repr(cause)
        return None

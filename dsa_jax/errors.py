"""The exception for deliberate refusals."""


class RefusalError(ValueError):
    """Input, a setting or a file that cannot be used. The message names the cause.

    Any other exception from this package is a bug.
    """

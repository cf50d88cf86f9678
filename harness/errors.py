"""The error that is the user's to mend."""


class UsageError(ValueError):
    """Bad arguments or files. The message is one line that ends with what to do, and the exit code is 2."""

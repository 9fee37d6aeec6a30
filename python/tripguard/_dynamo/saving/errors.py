"""The two ways in which the cache on disk leaves an entry to be traced. Each message is for the user."""


class NotSaveable(Exception):
    """Another process could not tell whether the entry fits."""


class Rejected(Exception):
    """A saved entry does not fit this process or this call. Each argument is one difference."""

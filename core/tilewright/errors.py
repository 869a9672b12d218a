"""The errors that tilewright raises on purpose."""


class Error(Exception):
    """Base of every deliberate error. The message names the cause and, where there is one, a way out."""

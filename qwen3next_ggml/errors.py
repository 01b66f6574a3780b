"""The errors that this package raises, apart from ValueError and TypeError for wrong arguments."""


class Error(Exception):
    """The base of this package's errors."""


class ModelFileError(Error):
    """A model file is missing, damaged or of a kind that cannot be run."""


class DeviceError(Error):
    """A device is missing, unreachable or short of memory."""


class ContextFullError(Error):
    """The tokens do not fit in the session, which stays as it was."""

    n_tokens: int  # that it would have to hold
    n_ctx: int


class SessionFileError(Error):
    """A saved session is damaged, too new or from another model."""

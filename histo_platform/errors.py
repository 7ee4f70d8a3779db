"""Errors meant for users. Each message names the file or key, the cause and the remedy."""


class HistoError(Exception):
    """Something that the user can mend; shown without a traceback."""


class SettingsError(HistoError):
    """Wrong usage or settings, so that nothing can run."""


class EncoderError(SettingsError):
    """The encoder or its weights cannot be had."""


class SlideError(HistoError):
    """One slide cannot be processed as it is; the others go on."""


class SheetError(HistoError):
    """A table that a user typed or saved is unreadable, conflicting or ambiguous."""

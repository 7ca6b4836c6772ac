"""The exception for invalid user input."""


class InputError(ValueError):
    """An invalid file, array or option. The message is one line that names the input and the cause."""

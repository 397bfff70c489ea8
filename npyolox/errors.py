"""The exceptions that npyolox raises on purpose. Each message names the cause and the fix."""


class InputError(ValueError):
    """An argument, option or file cannot be used. The base of every error raised here."""


class ImageError(InputError):
    """A photo or video cannot be read."""


class ModelError(InputError):
    """A model cannot be found, loaded or understood, or its outputs make no sense."""

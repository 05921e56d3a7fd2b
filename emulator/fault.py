"""The emulator's one error."""


class Fault(Exception):
    """What a GPU would trap on, hang on or get wrong, or what the emulator does not know."""

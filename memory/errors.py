"""The errors that Tilewise raises."""


class Error(Exception):
    """The base of every Tilewise error."""


class InvalidArguments(Error, ValueError):
    """The request makes no sense on any engine."""


class OutOfRange(InvalidArguments, IndexError):
    """An index names no element."""


class Unimplemented(Error, NotImplementedError):
    """The request is valid, but nothing here can run it."""


class Recording(Unimplemented):
    """A tracer of PyTorch's is at work, and a call that it can take as a custom operation must become one."""


class OutOfMemory(Error, MemoryError):
    """An allocation failed. The engine is still usable."""


class DeviceError(Error, RuntimeError):
    """A device, its driver or its compiler is missing or has failed."""


def add_context(error: Error, caller: str) -> None:
    error.args = (f"{caller}: {error}",)

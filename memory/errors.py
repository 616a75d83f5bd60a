"""The errors that Tilewise raises."""


class Error(Exception):
    """The base of every Tilewise error."""


class InvalidArguments(Error, ValueError):
    """The request makes no sense on any engine."""


class OutOfRange(InvalidArguments, IndexError):
    """An index names no element."""


class IntegerOverflow(Error, OverflowError):
    """An integer intermediate does not fit the 64 bits that carry it."""


class Unimplemented(Error, NotImplementedError):
    """The request is valid, but nothing here can run it."""


class TracerActive(Unimplemented):
    """A tracer of PyTorch's is at work, and a call that it can take as a custom operation must become one."""


class OutOfMemory(Error, MemoryError):
    """An allocation failed. The engine is still usable."""


class DeviceError(Error, RuntimeError):
    """A device, its driver or its compiler is missing or has failed."""


# What a GPU's kernel has found is raised by a later call, whose own arguments are sound. So none of these is
# an InvalidArguments, which a caller may take as a reason to try that call in another way.
class ReportedOutOfRange(DeviceError, IndexError):
    """An earlier kernel met an index that names no element."""


class ReportedOverflow(DeviceError, OverflowError):
    """An earlier kernel met an integer intermediate that does not fit."""


class ReportedValue(DeviceError, ValueError):
    """An earlier kernel met another value that it must not be given."""


def add_context(error: Error, caller: str) -> None:
    error.args = (f"{caller}: {error}",)

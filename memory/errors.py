"""The errors that Tilewise raises."""


class Error(Exception):
    """The base of every Tilewise error."""


class InvalidArguments(Error, ValueError):
    """The request makes no sense on any engine."""


class OutOfRange(InvalidArguments, IndexError):
    """An index is outside the axis that it indexes."""


class IntegerOverflow(Error, OverflowError):
    """An integer intermediate does not fit the 64 bits in which it is computed."""


class Unimplemented(Error, NotImplementedError):
    """The request is valid, but nothing here can run it."""


class TracerActive(Unimplemented):
    """PyTorch is tracing, and would miss a kernel. The call must be recorded as a custom operation."""


class GradientNeeded(InvalidArguments):
    """A PyTorch tensor needs a gradient. The call must be recorded in autograd, or else be refused."""


class OutOfMemory(Error, MemoryError):
    """An allocation failed. The engine is still usable."""


class DeviceError(Error, RuntimeError):
    """A device, its driver or its compiler is missing or has failed."""


# An error that a GPU's kernel finds is raised by a later call, whose own arguments are sound. So none of the
# next three is an InvalidArguments, which a caller may take as a reason to try that call in another way.
class ReportedOutOfRange(DeviceError, IndexError):
    """An earlier kernel met an index that is outside its axis."""


class ReportedOverflow(DeviceError, OverflowError):
    """An earlier kernel met an integer intermediate that does not fit."""


class ReportedValue(DeviceError, ValueError):
    """An earlier kernel met some other value that is invalid for its operation."""


def add_context(error: Error, caller: str) -> None:
    """Put the call that failed in front of an error's message."""
    error.args = (f"{caller}: {error}",)

"""The builder's errors. The command exits with 2 on a `UsageError`, and with 1 on the rest."""

from precast import PrecastError


class UsageError(PrecastError):
    """A wrong call, or an environment that lacks what the call needs."""


class MatrixError(UsageError):
    """A wrong matrix. The message starts with its file and line."""


class BuildError(PrecastError):
    """A cell didn't compile, or artifacts failed a check."""


class SimulationError(PrecastError):
    """A kernel can't be simulated, or went wrong while it was."""

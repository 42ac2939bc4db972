"""The builder: compiles a matrix of kernels with no GPU, and simulates them on the CPU."""

from precast_aot.errors import BuildError, MatrixError, SimulationError, UsageError
from precast_aot.simulation import simulate

__all__ = ["BuildError", "MatrixError", "SimulationError", "UsageError", "simulate"]

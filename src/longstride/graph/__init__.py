"""The ops that models are written in, and the native program that they are recorded into."""

from longstride.graph.program import Program, Span
from longstride.graph.recorder import Graph, Value

__all__ = ["Graph", "Program", "Span", "Value"]

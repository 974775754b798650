"""The ops that models are written in, and the native program that they are recorded into."""

from longstride._native import Activation, Gate, Grid
from longstride.graph.adapters import LoadedAdapter
from longstride.graph.encoder import EncoderGraph
from longstride.graph.ops import Routing, Value
from longstride.graph.program import Program, Span
from longstride.graph.recorder import Graph, packed_bytes
from longstride.graph.weights import Weights

__all__ = [
    "Activation",
    "EncoderGraph",
    "Gate",
    "Graph",
    "Grid",
    "LoadedAdapter",
    "Program",
    "Routing",
    "Span",
    "Value",
    "Weights",
    "packed_bytes",
]

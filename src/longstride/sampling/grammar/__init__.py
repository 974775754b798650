"""Constrained decoding, on llguidance."""

from longstride.sampling.grammar.compiler import Grammar, GrammarCompiler
from longstride.sampling.grammar.constraint import Constraint, constraint_of
from longstride.sampling.grammar.guide import Guide
from longstride.sampling.grammar.masks import MaskFiller

__all__ = ["Constraint", "Grammar", "GrammarCompiler", "Guide", "MaskFiller", "constraint_of"]

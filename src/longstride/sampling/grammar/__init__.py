"""Constrained decoding, on llguidance."""

from longstride.sampling.grammar.channels import ChannelConstraint
from longstride.sampling.grammar.compiler import Grammar, GrammarCompiler
from longstride.sampling.grammar.constraint import Constraint
from longstride.sampling.grammar.masks import MaskFiller
from longstride.sampling.grammar.source import GrammarSource, grammar_source

__all__ = [
    "ChannelConstraint",
    "Constraint",
    "Grammar",
    "GrammarCompiler",
    "GrammarSource",
    "MaskFiller",
    "grammar_source",
]

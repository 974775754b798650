"""The sources of guesses: one protocol, one tree, and one file per source."""

from longstride.drafters.callable import CallableDrafter, DraftFunction
from longstride.drafters.draft import Draft, DraftSubject
from longstride.drafters.grammar import GrammarDrafter
from longstride.drafters.lookup import LookupDrafter
from longstride.drafters.model import ModelDrafter
from longstride.drafters.mtp import MtpDrafter
from longstride.drafters.prediction import PredictionDrafter
from longstride.drafters.protocol import Drafter, Market
from longstride.drafters.recycle import RecycleDrafter
from longstride.drafters.tree import ROOT, DraftTree, Odds

__all__ = [
    "ROOT",
    "CallableDrafter",
    "Draft",
    "DraftFunction",
    "DraftSubject",
    "DraftTree",
    "Drafter",
    "GrammarDrafter",
    "LookupDrafter",
    "Market",
    "ModelDrafter",
    "MtpDrafter",
    "Odds",
    "PredictionDrafter",
    "RecycleDrafter",
]

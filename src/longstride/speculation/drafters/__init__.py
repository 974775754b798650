"""The sources of guesses: one protocol, one tree, and one file per source."""

from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.callable import CallableDrafter, DraftFunction
from longstride.speculation.drafters.grammar import GrammarDrafter
from longstride.speculation.drafters.lookup import LookupDrafter
from longstride.speculation.drafters.model import ModelDrafter
from longstride.speculation.drafters.mtp import MtpDrafter
from longstride.speculation.drafters.prediction import PredictionDrafter
from longstride.speculation.drafters.protocol import Drafter, StepBudget
from longstride.speculation.drafters.recycle import RecycleDrafter
from longstride.speculation.tree import ROOT, DraftTree, Odds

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
    "ModelDrafter",
    "MtpDrafter",
    "Odds",
    "PredictionDrafter",
    "RecycleDrafter",
    "StepBudget",
]

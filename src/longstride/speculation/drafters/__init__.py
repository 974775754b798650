"""The sources of guesses: one protocol, and one file for each drafter."""

from longstride.speculation.drafters.callable import CallableDrafter, DraftFunction
from longstride.speculation.drafters.grammar import GrammarDrafter
from longstride.speculation.drafters.lookup import LookupDrafter
from longstride.speculation.drafters.model import ModelDrafter
from longstride.speculation.drafters.mtp import MtpDrafter
from longstride.speculation.drafters.prediction import PredictionDrafter
from longstride.speculation.drafters.protocol import Drafter, StepBudget
from longstride.speculation.drafters.recycle import RecycleDrafter

__all__ = [
    "CallableDrafter",
    "DraftFunction",
    "Drafter",
    "GrammarDrafter",
    "LookupDrafter",
    "ModelDrafter",
    "MtpDrafter",
    "PredictionDrafter",
    "RecycleDrafter",
    "StepBudget",
]

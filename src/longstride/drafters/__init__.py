"""The sources of guesses: one protocol, one tree, and one file per source."""

from longstride.drafters.callable import CallableDrafter, DraftFunction
from longstride.drafters.lookup import LookupDrafter
from longstride.drafters.protocol import Draft, Drafter, DraftSubject
from longstride.drafters.tree import ROOT, DraftTree, Odds

__all__ = [
    "ROOT",
    "CallableDrafter",
    "Draft",
    "DraftFunction",
    "DraftSubject",
    "DraftTree",
    "Drafter",
    "LookupDrafter",
    "Odds",
]

"""A head's training loss, its shortlist of tokens, and its measured acceptance rate."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from longstride._native import PANEL
from longstride.training.learning.batches import Batch, Vocabulary
from longstride.training.learning.network import Network, column_sizes

DEPTH = 3  # of the drafts that it is trained and tested on

_STATE_WEIGHT = 3.0
_COVERAGE = 0.9  # of the model's first choices. Most of the rest that can be guessed are in the context
_MAX_LISTED = 32768


def loss(network: Network, vocabulary: Vocabulary, batch: Batch, depth: int) -> tuple[Tensor, float]:
    """Returns the loss to descend, and the first step's part of it.

    It is the divergence from the model's distribution, and the error in the state, which says far more of
    each row. Both distributions are over the batch's candidates and tokens only: nearly all of the mass, for
    a small part of the output head's cost.
    """
    columns = torch.unique(torch.cat([batch.candidates.flatten(), batch.tokens]))
    output = vocabulary.output(columns[columns >= 0])
    wanted = functional.log_softmax((batch.after @ output.T).float(), 1)
    chances = wanted.exp()
    entropy, sizes, positions = -(chances * wanted).sum(1), column_sizes(batch.after), batch.positions
    losses = []
    for step, predicted in enumerate(network.unroll(batch.embedded, batch.before, batch.lengths, depth)):
        divergence = functional.cross_entropy(predicted @ output.T, chances, reduction="none") - entropy
        error = ((predicted - batch.after) / sizes).square().mean(1)
        losses.append((divergence + _STATE_WEIGHT * error)[positions >= step].mean())
    return torch.stack(losses).mean(), losses[0].item()


def choose_shortlist(favourites: NDArray[np.int32], vocabulary: int) -> NDArray[np.intp]:
    """Chooses the tokens that the head always scores, in whole panels: one costs no more than a token."""
    counts = np.bincount(favourites // PANEL)
    ranked = np.argsort(-counts, kind="stable")
    needed = int(np.searchsorted(counts[ranked].cumsum(), _COVERAGE * len(favourites))) + 1
    tokens = (
        np.sort(ranked[: min(needed, _MAX_LISTED // PANEL)])[:, None] * PANEL + np.arange(PANEL)
    ).ravel()
    return tokens[tokens < vocabulary]


@torch.no_grad()
def acceptance(
    network: Network, vocabulary: Vocabulary, texts: Iterable[Batch], shortlist: NDArray[np.intp]
) -> list[float]:
    """Measures, for each draft step, how often the head picks the model's token when all before it did.

    Each batch is one text with a greedy answer. Drafts start from every token of that, and score what the
    engine would: the shortlist, and the panels of the tokens so far.
    """
    listed = torch.from_numpy(shortlist).to(vocabulary.device)
    listed_output = vocabulary.output(listed)
    tried, right = np.zeros(DEPTH), np.zeros(DEPTH)
    for text in texts:
        panels, rows = text.tokens // PANEL, text.positions
        more = (torch.unique(panels)[:, None] * PANEL + torch.arange(PANEL, device=listed.device)).flatten()
        more = more[(more < vocabulary.size) & ~torch.isin(more, listed)]
        first_seen = (panels[:, None] == more // PANEL).int().argmax(0)
        columns, output = torch.cat([listed, more]), torch.cat([listed_output, vocabulary.output(more)])
        truth = text.candidates[:, 0]
        reached = truth >= 0
        reached &= reached.roll(1) & (rows > 0)  # an answer's first token comes before any draft
        for step, predicted in enumerate(network.unroll(text.embedded, text.before, text.lengths, DEPTH)):
            logits = predicted @ output.T
            logits[:, len(listed) :].masked_fill_(first_seen > rows[:, None] - step, -torch.inf)
            hits = reached & (columns[logits.argmax(1)] == truth)
            tried[step] += reached.sum().item()
            right[step] += hits.sum().item()
            reached = hits.roll(1) & (rows > 0)
    rates: list[float] = (right / np.maximum(tried, 1)).tolist()
    return rates

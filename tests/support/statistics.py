"""Chi-square tests and divergences. Seeds are fixed, so a test that passes once always does."""

import math

import numpy as np


def softmax(logits):
    weights = np.exp(logits - np.max(logits))
    return weights / weights.sum()


def fits(draws, probabilities, order=None, bins=100):
    """Whether `draws` follow `probabilities`, pooled along `order` into bins of about equal mass."""
    probabilities = np.asarray(probabilities)
    counts = np.bincount(draws, minlength=len(probabilities))
    if counts[probabilities == 0].any():
        return False
    order = np.argsort(-probabilities, kind="stable") if order is None else order
    order = order[probabilities[order] > 0]
    mass = probabilities[order]
    labels = np.minimum((np.cumsum(mass) - mass / 2) * bins, bins - 1).astype(int)
    expected, observed = np.bincount(labels, mass) * len(draws), np.bincount(labels, counts[order])
    used = expected > 0
    return _plausible(observed[used], expected[used], used.sum() - 1)


def independent(first, second):
    table = np.zeros((max(first) + 1, max(second) + 1))
    np.add.at(table, (first, second), 1)
    expected = np.outer(table.sum(1), table.sum(0)) / len(first)
    return _plausible(table, expected, (table.shape[0] - 1) * (table.shape[1] - 1))


def _plausible(observed, expected, freedom):
    """Below the 99.99th percentile, by the Wilson-Hilferty approximation."""
    if freedom == 0:
        return True
    spread = 2 / (9 * freedom)
    return ((observed - expected) ** 2 / expected).sum() < freedom * (
        1 - spread + 3.72 * math.sqrt(spread)
    ) ** 3


def mean_divergence(expected, logits):
    """The KL divergence of each row of `logits` from that of `expected`, averaged."""
    rows = zip(expected, logits, strict=True)
    pairs = ((softmax(a.astype(float)), softmax(b.astype(float))) for a, b in rows)
    return float(np.mean([a @ np.log(a / b) for a, b in pairs]))

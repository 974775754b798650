"""A model and head of each family, trained for seconds to count in two interleaved runs of letters.

Each letter is the successor of the one before the last, as in "a e b f c g", so the last token says nothing
of the next. A head that is given the right token, but not the model's state for it, can only guess.
"""

from contextlib import contextmanager
from functools import cache

import torch

from tests.support import families
from tests.support.families import FULL, LINEAR, SLIDING
from tests.support.heads import GemmaPair, QwenPair

FAMILIES = ("qwen3.5", "gemma4")
LETTERS = b"abcdefghijk"
DEPTH = 3  # of the drafts that it is trained for

_BATCH, _LENGTH = 5, 64
_RESTARTS = 0.3  # the share of letters that break the rule, so that nothing older stands in for the last two
_LEARNED = 0.05  # the loss of the worst draft step, on fresh text
_MAX_STEPS = 1000


def counting(start, length):
    text = list(start)
    while len(text) < length:
        text.append(LETTERS[(LETTERS.index(text[-2]) + 1) % len(LETTERS)])
    return text


@contextmanager
def one_thread():
    """The fastest, for tiny models."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@cache
@one_thread()
def trained(family, seed=0):
    """Training goes on until the task is learned, so that another machine's rounding costs only steps."""
    pair = _untrained(family, seed)
    modules = torch.nn.ModuleList([pair.target, pair.head]).requires_grad_(True)
    optimizer = torch.optim.Adam(modules.parameters(), 0.01, betas=(0.9, 0.95), fused=True)
    recent = 1.0
    for _ in range(_MAX_STEPS):
        tokens, answers = _batch()
        losses = torch.stack(
            [
                torch.nn.functional.cross_entropy(
                    logits[:, 1:].flatten(0, 1), answers[:, step + 1 :].flatten()
                )
                for step, logits in enumerate(pair.unrolled(tokens, DEPTH))
            ]
        )
        recent += (losses.max().item() - recent) / 4
        if recent < _LEARNED:
            break
        optimizer.zero_grad()
        losses.sum().backward()
        torch.nn.utils.clip_grad_norm_(modules.parameters(), 1.0, foreach=True)
        optimizer.step()
    assert recent < _LEARNED
    for parameter in modules.requires_grad_(False).parameters():
        parameter.copy_(parameter.bfloat16())
    return pair


def _untrained(family, seed):
    small = {"num_hidden_layers": 2, "intermediate_size": 64}
    if family == "qwen3.5":
        delta = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 32}
        return QwenPair(families.make(family, seed, layer_types=[LINEAR, FULL], head_dim=16, **small | delta))
    small["layer_types"] = [SLIDING, FULL]
    target = families.make(family, seed, sliding_window=3, final_logit_softcapping=None, **small)
    return GemmaPair(target, small)


def _batch():
    """Tokens, and what the rule says comes after each but the first."""
    letters = torch.randint(len(LETTERS), (_BATCH, _LENGTH))
    follows = torch.rand(_BATCH, _LENGTH) > _RESTARTS
    for at in range(2, _LENGTH):
        letters[:, at] = torch.where(follows[:, at], (letters[:, at - 2] + 1) % len(LETTERS), letters[:, at])
    return letters + LETTERS[0], (letters.roll(1, 1) + 1) % len(LETTERS) + LETTERS[0]

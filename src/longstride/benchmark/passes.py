"""Measures prefill, plain decoding and a pass of several rows, beside the memory-read limit.

Every round takes each measurement once, and a ratio is the median of ratios taken moments apart, so that a
machine whose speed drifts moves both sides alike.
"""

import random
import time
from dataclasses import dataclass
from statistics import median

from longstride.benchmark import driver
from longstride.benchmark.bandwidth import READ_STREAMS
from longstride.cache import PAGE_SLOTS, PageTable
from longstride.engine.sequence import Sequence
from longstride.engine.step import Engine
from longstride.errors import OptionError
from longstride.loading.model import Model
from longstride.sampling import SamplingParams
from longstride.session.prompt import make_request
from longstride.speculation.draft import Draft
from longstride.speculation.drafters.mtp import MtpDrafter

_PASS_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_PROMPT_TOKENS = 512
_DECODE_STEPS = 8  # between two readings of the limit
_DECODE_BURSTS = 3


@dataclass(frozen=True)
class PassCost:
    rows: int
    ms: float
    matmul_ms: float
    attention_ms: float
    other_ms: float
    ratio: float  # to a pass of one row


@dataclass(frozen=True)
class Speeds:
    read_limit_bytes_per_second: float
    depth: int
    prompt_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    decode_share_of_read_limit: float
    outside_forward_share: float
    passes: list[PassCost]
    head_step_share: float | None  # of a plain pass: one draft step of a multi-token-prediction head


@dataclass(frozen=True)
class _Burst:
    """The seconds that a plain step took, its forward call, and a read of the weights by count of streams."""

    step: float
    forward: float
    reads: list[float]


def measure_speeds(model: Model, engine: Engine, rounds: int, depth: int) -> Speeds:
    """Every measurement starts from `depth` tokens in the cache, which are read once and not timed."""
    if model.context < (needed := depth + 2 * PAGE_SLOTS):
        raise OptionError(f"The benchmark needs a context of {needed} tokens, not {model.context}.")
    program, length = model.program, min(_PROMPT_TOKENS, model.context - depth - max(_PASS_ROWS))
    draw = random.Random(0)

    def begin(tokens: int, salt: str) -> Sequence:
        """Reads this many new tokens after the context. With no context, the salt keeps them new."""
        prompt = context + draw.choices(range(program.vocabulary), k=tokens)
        return _start_plain(engine, model, prompt, "deep" if depth else salt)

    context = draw.choices(range(program.vocabulary), k=depth)
    if depth:
        engine.remove(begin(1, ""))

    prefills: list[float] = []
    bursts: list[_Burst] = []
    head_shares: list[float] = []
    head = MtpDrafter(model.head) if model.head else None
    passes: dict[int, list[tuple[float, ...]]] = {rows: [] for rows in _PASS_ROWS}
    for index in range(rounds):
        start = time.perf_counter()
        sequence = begin(length, f"prefill {index}")
        prefills.append(time.perf_counter() - start)
        prompt = sequence.request.prompt
        engine.pool.grow(sequence.table, len(prompt) + max(_PASS_ROWS))
        for rows, costs in passes.items():
            costs.append(_time_pass(engine, prompt, sequence.table, rows))
        if head:
            head_shares += (_time_head(engine, head, sequence) for _ in range(_DECODE_BURSTS))
            head.release(sequence)
        engine.remove(sequence)
        bursts += _decode(engine, begin(8, f"decode {index}"))

    # The limit is the best way to read, chosen over all readings so that noise does not choose it.
    best = min(range(len(READ_STREAMS)), key=lambda way: median(burst.reads[way] for burst in bursts))
    return Speeds(
        read_limit_bytes_per_second=program.streamed_bytes / median(burst.reads[best] for burst in bursts),
        depth=depth,
        prompt_tokens=length,
        prefill_tokens_per_second=length / median(prefills),
        decode_tokens_per_second=1 / median(burst.step for burst in bursts),
        decode_share_of_read_limit=median(burst.reads[best] / burst.step for burst in bursts),
        outside_forward_share=median(1 - burst.forward / burst.step for burst in bursts),
        passes=[PassCost(rows, *map(median, zip(*costs, strict=True))) for rows, costs in passes.items()],
        head_step_share=median(head_shares) if head else None,
    )


def _start_plain(engine: Engine, model: Model, prompt: list[int], salt: str) -> Sequence:
    params = SamplingParams(
        temperature=0.8,
        top_p=0.95,
        top_k=0,
        seed=0,
        max_tokens=model.context,
        ignore_eos=True,
        speculate=False,
    )
    return driver.start(engine, model, make_request(model, prompt, params, cache_salt=salt))


def _time_pass(engine: Engine, prompt: list[int], table: PageTable, rows: int) -> tuple[float, ...]:
    """Times a pass over a chain of guesses, between passes of one row. Returns a PassCost's fields."""

    def run(count: int) -> list[float]:
        engine.program.run(
            [engine.pool.span(table, prompt[:count], len(prompt) + 1, range(-1, count - 2), count)]
        )
        return [1e3 * seconds for seconds in engine.program.seconds]

    before, phases, after = run(1), run(rows), run(1)
    return sum(phases), *phases, 1.0 if rows == 1 else 2 * sum(phases) / (sum(before) + sum(after))


def _time_head(engine: Engine, head: MtpDrafter, sequence: Sequence) -> float:
    """Times a head's step, with its Python, against a plain pass that runs first to set the CPU's caches."""
    engine.program.run([engine.pool.span(sequence.table, sequence.tokens[-1:], len(sequence.tokens), (), 1)])
    start = time.perf_counter()
    next(head.offers([Draft(sequence, max_nodes=1, max_depth=1, pool=engine.pool)], 0)).run()
    return (time.perf_counter() - start) / sum(engine.program.seconds)


def _decode(engine: Engine, sequence: Sequence) -> list[_Burst]:
    """Times whole plain steps. With no depth, nearly all the bytes that they read are weights."""
    program = engine.program
    bursts = []
    for _ in range(_DECODE_BURSTS):
        reads = [program.runtime.time_reading(program.streamed_matrices, streams) for streams in READ_STREAMS]
        forward, start = 0.0, time.perf_counter()
        for _ in range(_DECODE_STEPS):
            engine.step()
            forward += sum(program.seconds)
        bursts.append(_Burst((time.perf_counter() - start) / _DECODE_STEPS, forward / _DECODE_STEPS, reads))
    engine.remove(sequence)
    return bursts

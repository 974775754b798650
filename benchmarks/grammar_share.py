"""The share of a decoding step that goes on grammar work, with speculation on and off.

python benchmarks/grammar_share.py WORKLOADS.jsonl MODEL [REQUESTS]

It runs the file's "json" requests one at a time. Steps that read a prompt are left out.
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path

from longstride import LLM, SamplingParams
from longstride.engine.step import Engine
from longstride.sampling.grammar import Constraint, MaskFiller
from longstride.speculation.draft import Draft
from longstride.speculation.drafters.grammar import GrammarDrafter

PARTS = {
    "masks": [(MaskFiller, "fill"), (MaskFiller, "take")],
    "constraint": [(Constraint, "accept")],
    "pruning": [(Draft, "prune"), (Draft, "constraint_at")],
    "drafter": [(GrammarDrafter, "propose")],
}


class Clock:
    """Times the engine's own methods. One that is called by another counts as its caller."""

    def __init__(self):
        self.seconds = Counter()
        self._decoding = self._inside = False
        for part, methods in PARTS.items():
            for owner, name in methods:
                setattr(owner, name, self._timed(getattr(owner, name), part))
        Engine.step = self._timed_step(Engine.step)

    def _timed(self, method, part):
        def timed(*arguments):
            if self._inside or not self._decoding:
                return method(*arguments)
            self._inside, start = True, time.perf_counter()
            try:
                return method(*arguments)
            finally:
                self.seconds[part] += time.perf_counter() - start
                self._inside = False

        return timed

    def _timed_step(self, step):
        def timed(engine):
            self._decoding = any(len(s.tokens) > s.prompt_length for s in engine.scheduler.running)
            start = time.perf_counter()
            step(engine)
            self.seconds["step"] += (time.perf_counter() - start) * self._decoding

        return timed


def main(path, model, count=sys.maxsize):
    rows = map(json.loads, Path(path).read_text(encoding="utf-8").splitlines())
    rows = [row for row in rows if row["workload"] == "json"]
    rows = rows[:: max(1, len(rows) // int(count))]
    clock = Clock()
    with LLM(model) as llm:
        for speculate in (True, False):
            clock.seconds.clear()
            tokens = steps = 0
            for row in rows:
                schema = row["response_format"]["json_schema"]["schema"]
                params = SamplingParams(
                    json_schema=schema, max_tokens=row["max_tokens"], temperature=0, speculate=speculate
                )
                (answer,) = llm.chat(row["messages"], params)
                tokens += len(answer.token_ids) - 1
                steps += answer.speculation.steps - 1
            total = clock.seconds["step"]
            shares = {part: clock.seconds[part] / total for part in PARTS}
            print(
                f"speculation {'on ' if speculate else 'off'}  grammar {sum(shares.values()):.1%} "
                f"({', '.join(f'{part} {share:.1%}' for part, share in shares.items())})  "
                f"{1000 * total / steps:.1f} ms a step, {tokens / steps:.2f} tokens a step, "
                f"{tokens / total:.0f} tokens/s",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])

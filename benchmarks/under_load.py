"""Speculation under several clients, against none, in overall tokens/s. Engines take turns step by step, so
a machine that changes speed within seconds slows them all alike.

python benchmarks/under_load.py MODEL DRAFT CLIENTS PROMPTS.jsonl...

Each file's first CLIENTS prompts arrive together.
"""

import sys
import time
from pathlib import Path

from longstride.loading.load import load_model, make_engine
from longstride.loading.options import EngineOptions
from longstride.protocols.cases import read_cases
from longstride.session.answer import AnswerParser


class Contender:
    def __init__(self, name, **options):
        options = EngineOptions(cache_memory="2GB", **options)
        self.model = load_model(name, options, progress=False)
        self.engine = make_engine(self.model, options)

    def begin(self, cases):
        model, self.seconds = self.model, 0.0
        self.sequences = [
            AnswerParser(model, case.request(model), lambda _: None).sequence() for case in cases
        ]
        for sequence in self.sequences:
            self.engine.add(sequence)

    def step(self):
        start = time.perf_counter()
        self.engine.step()
        self.seconds += time.perf_counter() - start


def main(model, draft, clients, *files):
    contenders = plain, *others = (
        Contender(model, drafters="none"),
        Contender(model, draft="none"),
        Contender(model, draft=draft),
    )
    print(f"{'':<12}{'no draft':>10}{'draft':>10}")
    for file in map(Path, files):
        for contender in contenders:
            contender.begin(read_cases(file.read_text(encoding="utf-8"), str(file))[: int(clients)])
        while busy := [contender for contender in contenders if contender.engine.busy]:
            min(busy, key=lambda contender: contender.seconds).step()
        for other in others:
            assert [s.tokens for s in other.sequences] == [s.tokens for s in plain.sequences]
        ratios = "".join(f"{plain.seconds / other.seconds:>10.2f}" for other in others)
        print(f"{file.stem:<12}{ratios}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

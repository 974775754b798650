"""What drafters cost when they do not help, and under load: tokens/s against no speculation, taking turns.

python benchmarks/drafter_costs.py MODEL
"""

import random
import sys
import time
from dataclasses import replace
from itertools import count, islice

import numpy as np

from longstride import LLM, SamplingParams

PARAMS = SamplingParams(temperature=0.8, seed=1, max_tokens=96, ignore_eos=True)
SEEDS = count()
TOPICS = ["a lighthouse", "winter", "a lost key", "bees", "a night train", "the tide", "an old map", "bread"]
RECORD = "".join(
    f"- {topic}: shelf {number * 7 % 23}, box {number * 5 % 17}\n" for number, topic in enumerate(TOPICS)
)


def prose(topic):
    return f"Here is a short story about {topic}.\n\n"


def copy(topic):
    return f"Stock list for {topic}:\n{RECORD}\nThe same list again:\n{RECORD}\nAnd once more:\n"


def speed_up(llm, prompts, params, rounds):
    """Each round has a new seed, or lookup would replay an answer. Cached prompts leave only decoding."""
    llm.complete(prompts, replace(params, max_tokens=1))
    seconds = {True: 0.0, False: 0.0}
    for seed in islice(SEEDS, rounds):
        for speculate in (False, True) if seed % 2 else (True, False):
            start = time.perf_counter()
            llm.complete(prompts, replace(params, speculate=speculate, seed=seed))
            seconds[speculate] += time.perf_counter() - start
    return seconds[False] / seconds[True]


def main(model):
    greedy = replace(PARAMS, temperature=0)
    with LLM(model, drafters="none") as llm:
        llm.complete("warm-up", greedy)
        start = time.perf_counter()
        (known,) = llm.complete(prose("rain"), greedy)
        step = (time.perf_counter() - start) / greedy.max_tokens
    answer = known.prompt_token_ids + known.token_ids

    def right_but_slow(tokens):
        time.sleep(6 * step)
        return np.array(answer[len(tokens) :][:4])

    def fast_but_wrong(tokens):
        return np.array(random.choices(range(1000, 2000), k=8))

    for drafter in (right_but_slow, fast_but_wrong):
        with LLM(model, drafters=[drafter]) as llm:
            print(f"{drafter.__name__:<18}{speed_up(llm, [prose('rain')], greedy, 16):.2f}x", flush=True)
    with LLM(model) as llm:
        for workload, params in ((prose, PARAMS), (copy, greedy)):
            for clients in (1, 2, 4, 8):
                ratio = speed_up(llm, [workload(topic) for topic in TOPICS[:clients]], params, 6)
                print(f"{workload.__name__:<6}{clients} clients   {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""`longstride doctor`'s forecast beside a real model's plain decoding, in turns.

python benchmarks/doctor_forecast.py MODEL PARAMETERS [WEIGHTS]
"""

import sys
import time
from statistics import median

from longstride import LLM, SamplingParams, machine
from longstride.benchmark.bandwidth import measure_bandwidth
from longstride.loading.options import EngineOptions

ROUNDS, TOKENS = 3, 32


def main(model, parameters, weights="q8"):
    forecasts, rates = [], []
    params = SamplingParams(max_tokens=TOKENS + 1, ignore_eos=True)
    with LLM(model, weights=weights, drafters="none") as llm:
        for _ in range(ROUNDS):
            bandwidth = measure_bandwidth(EngineOptions().make_runtime(), machine.available_memory() // 2)
            forecasts.append(bandwidth.decode_rate(int(float(parameters)), weights))
            times = [time.perf_counter() for _ in llm.stream("Once upon a time", params)]
            rates.append(TOKENS / (times[-1] - times[0]))
    ratios = sorted(forecast / rate for forecast, rate in zip(forecasts, rates, strict=True))
    print(
        f"{model} {weights}: forecast {median(forecasts):.1f} tokens/s, measured {median(rates):.1f}; "
        f"ratio {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

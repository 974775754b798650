"""What the 8-bit cache costs, as KL divergence from f16 attention. Run with `-s` to see the figures.

Both sides have bf16 weights and so float activations. With quantised weights any change at all reshuffles the
rounding of the activations, and that noise would hide the cache's. The text is Python's language reference.
"""

from pydoc_data.topics import topics

import pytest

from longstride import machine
from tests.support.engine import all_logits, load
from tests.support.statistics import mean_divergence

SCORED = 1000  # the last positions of the text, which see the most of the cache


@pytest.mark.parametrize("length", [1000, 8000])
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_the_q8_cache_stays_close_to_f16(size, length):
    logits = {}
    for kv in ("f16", "q8"):
        options = {"weights": "bf16", "kv": kv, "drafters": "none", "threads": machine.usable_threads()}
        model = load(f"HuggingFaceTB/SmolLM2-{size}-Instruct", **options)
        tokens = model.tokenizer.encode(topics["specialnames"])[:length]
        assert len(tokens) == length
        logits[kv] = all_logits(model, tokens, chunk=128, first=length - SCORED)
    divergence = mean_divergence(logits["f16"], logits["q8"])
    print(f"\nSmolLM2-{size} at {length} tokens: KL {divergence:.5f}")
    assert 0 < divergence <= 0.001

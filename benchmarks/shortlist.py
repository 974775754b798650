"""How much of real text lies in the shortlist that Qwen3.5's head drafts from.

python benchmarks/shortlist.py ggml-vocab-qwen35.gguf TEXT_FILE ...

Each file is cut into pieces that stand for a request: a prompt, and an answer whose tokens are counted.
"""

import sys
from pathlib import Path
from statistics import mean

from longstride._native import PANEL
from longstride.checkpoints.gguf_model.container import Container
from longstride.checkpoints.gguf_model.vocabulary import Vocabulary
from longstride.models.qwen3_5_mtp import COMMON_TOKENS
from longstride.speculation.drafters.shortlist import Shortlist
from longstride.text.gguf_tokenizer import read_gguf

PROMPT, ANSWER = 100, 400


def coverage(tokens, vocabulary):
    """The share of answer tokens that were scored, and the mean count of tokens scored."""
    covered, sizes = [], []
    for start in range(0, len(tokens) - PROMPT - ANSWER, PROMPT + ANSWER):
        shortlist, context = Shortlist(COMMON_TOKENS, vocabulary), tokens[start : start + PROMPT]
        for token in tokens[start + PROMPT : start + PROMPT + ANSWER]:
            panels = set(shortlist.after(context))
            covered.append(token < COMMON_TOKENS or token // PANEL in panels)
            sizes.append(COMMON_TOKENS + PANEL * len(panels))
            context.append(token)
    return mean(covered), mean(sizes)


def main(vocabulary, *files):
    tokenizer, _, _ = read_gguf(Vocabulary(Container(Path(vocabulary)).metadata))
    print(f"{'file':<28}{'tokens':>8}{'common':>8}{'covered':>9}{'scored':>8}")
    for file in map(Path, files):
        tokens = tokenizer.encode(file.read_text(encoding="utf-8")).ids
        common, (covered, scored) = (
            mean(token < COMMON_TOKENS for token in tokens),
            coverage(tokens, tokenizer.get_vocab_size()),
        )
        print(f"{file.name:<28}{len(tokens):>8}{common:>8.0%}{covered:>9.0%}{scored:>8.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])

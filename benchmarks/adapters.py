"""What an adapter costs: tokens a second with it, beside the same loaded model without.

python benchmarks/adapters.py [ADAPTER] [--model MODEL] [--weights q8] [--rounds 9]

With no adapter given, peft trains one of rank 16 on every linear layer, briefly, and keeps it in build/.
Drafters are off, since an adapter changes the text and so what they guess.
"""

import argparse
import time
from pathlib import Path
from statistics import median

from longstride import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi"}
QUESTIONS = [f"What is the capital of {country}?" for country in FACTS]
# A name, the sequences at once, and the tokens of each one's prompt and answer.
LOADS = [("decode, 1 sequence", 1, 32, 96), ("decode, 8 sequences", 8, 4, 24), ("prefill", 1, 384, 1)]


def trained_adapter():
    """Teaches the model to answer as a pirate."""
    folder = Path(__file__).parents[1] / "build" / "adapter"
    if (folder / "adapter_model.safetensors").exists():
        return folder
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    for question, city in [*zip(QUESTIONS, FACTS.values(), strict=True)] * 3:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        answer = tokenizer.encode(f"Arr, that be {city}, matey!{tokenizer.eos_token}")
        model(
            torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def rate(llm, lora, sequences, prompt, answer):
    """Returns tokens a second: of the answers after their first token, or else of the prompt."""

    def seconds(tokens):
        prompts = [list(range(1000 + index, 1000 + index + prompt)) for index in range(sequences)]
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        start = time.perf_counter()
        llm.complete(prompts, params, lora=lora, cache_salt=str(start))
        return time.perf_counter() - start

    return prompt / seconds(1) if answer == 1 else sequences * (answer - 1) / (seconds(answer) - seconds(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("adapter", nargs="?")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    lora = {"tuned": arguments.adapter or trained_adapter()}
    with LLM(arguments.model, lora=lora, weights=arguments.weights, drafters="none") as llm:
        print(f"{'tokens a second':<22}{'base':>8}{'adapter':>9}{'ratio':>7}  (median of the rounds' ratios)")
        for name, *load in LOADS:
            rounds = [[rate(llm, each, *load) for each in (None, "tuned")] for _ in range(arguments.rounds)]
            base, tuned = map(median, zip(*rounds, strict=True))
            print(f"{name:<22}{base:>8.0f}{tuned:>9.0f}{median(b / a for a, b in rounds):>7.1%}")


if __name__ == "__main__":
    main()

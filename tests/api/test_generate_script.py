"""A script written for transformers, run on SmolLM2-135M-Instruct with only its model line changed."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from longstride import LLM

QUESTIONS = ["What is the capital of France?", "Name three rivers of Europe, and say where each one ends."]


def script(checkpoint, model):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    model.to("cpu")
    model.eval()
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
    with torch.no_grad():
        out = model.generate(**inputs, max_new_tokens=16, pad_token_id=tokenizer.eos_token_id)
    return out, tokenizer.batch_decode(out[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def test_a_left_padded_batch_gives_transformers_own_output(smol_model):
    expected, texts = script(
        smol_model, AutoModelForCausalLM.from_pretrained(smol_model, dtype=torch.float32)
    )
    with LLM(smol_model, weights="bf16") as llm:
        out, our_texts = script(smol_model, llm)
    assert our_texts == texts
    assert torch.equal(out, expected)
    assert "Paris" in texts[0]
    padded = (out == 2).tolist()
    assert [(row[0], row[-1]) for row in padded] == [(True, True), (False, False)]

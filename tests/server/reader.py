"""A scripted model that does an agent's smallest job: it calls a tool to read a note, and then quotes it."""

from tests.support.models import chain, scripted_model
from tests.support.shared import shared_file

THOUGHT, WORD = "The note will tell.", "marmalade-4711"


def reader_model(folder, name, arguments):
    """Writes a model with Qwen3.5's template that calls `name`, until WORD is in its prompt and it says that.

    A scripted model sees only its last token. But a repetition penalty below 1 favours the tokens that the
    prompt holds, and so WORD beats the call only once a tool's result has brought it in.
    """
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    script = (
        chain("<think>", "\n", THOUGHT, "</think>")
        | {"</think>": {WORD: 0.7, "<tool_call>": 0.3}}
        | chain("<tool_call>", f"\n<function={name}>\n{values}</function>\n", "</tool_call>")
    )
    return scripted_model(
        folder,
        script,
        template=shared_file("templates/Qwen3.5-4B.jinja").read_text(),
        generation={"do_sample": True, "top_k": 1, "repetition_penalty": 0.2},  # agents set a temperature
        max_position_embeddings=1 << 18,  # a token is a byte
        num_attention_heads=1,
        num_key_value_heads=1,
    )

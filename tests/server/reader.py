"""A scripted model that does an agent's smallest job: it calls a tool to read a note, and then quotes it."""

import json

from tests.support.models import chain, scripted_model
from tests.support.shared import shared_file

THOUGHT, WORD = "The note will tell.", "marmalade-4711"
TEMPLATES = {"xml": "Qwen3.5-4B", "json": "Qwen-Qwen3-0.6B"}  # by the format of their calls


def reader_model(folder, call_format, calls):
    """Writes a model that makes a call, until WORD is in its prompt and it says that.

    `calls` has the arguments for each tool's name, and the first that a request allows is made.
    A scripted model sees only its last token. But a repetition penalty below 1 favours the tokens that the
    prompt holds, and so WORD beats a call only once a tool's result has brought it in.
    """
    # The grammar forces a call's opening as a token of its own, so the script parts there too.
    if call_format == "xml":
        thinking, opening = chain("<think>", "\n", THOUGHT), "\n<function="
        rests = [_xml_call(name, arguments) for name, arguments in calls.items()]
    else:
        thinking, opening = chain("\n", "<think>", THOUGHT), '\n{"name": "'
        rests = [f'{name}", "arguments": {json.dumps(arguments)}}}\n' for name, arguments in calls.items()]
    script = (
        thinking
        | {THOUGHT: "</think>", "</think>": {WORD: 0.7, "<tool_call>": 0.3}, "<tool_call>": opening}
        | {opening: {rest: 0.5 ** (1 + place) for place, rest in enumerate(rests)}}
        | dict.fromkeys(rests, "</tool_call>")
    )
    return scripted_model(
        folder,
        script,
        template=shared_file(f"templates/{TEMPLATES[call_format]}.jinja").read_text(),
        generation={"do_sample": True, "top_k": 1, "repetition_penalty": 0.2},  # greedy at any temperature
        max_position_embeddings=1 << 18,  # a token is a byte
        num_attention_heads=1,
        num_key_value_heads=1,
    )


def _xml_call(name, arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"{name}>\n{values}</function>\n"

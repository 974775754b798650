"""A scripted model that does an agent's smallest job: it calls a tool to read a note, and then quotes it."""

import json

from tests.support.models import chain, scripted_model
from tests.support.shared import shared_file

THOUGHT, WORD = "The note will tell.", "marmalade-4711"
TEMPLATES = {"xml": "Qwen3.5-4B", "json": "Qwen-Qwen3-0.6B"}  # by the format of their calls


def reader_model(folder, call_format, calls, context=8192):
    """Writes a model that makes a call, until WORD is in its prompt and it says that.

    `calls` has the arguments for each tool's name, and the first that a request allows is made.
    A scripted model sees only its last token. But a repetition penalty below 1 favours the tokens that the
    prompt holds, and so WORD beats a call only once a tool's result has brought it in.
    """
    # Text that the grammar forces has one spelling in tokens, so the script parts wherever such text may end.
    if call_format == "xml":
        thinking, opening, parted = chain("<think>", "\n", THOUGHT), "\n<function=", _xml_call
    else:
        thinking, opening, parted = chain("\n", "<think>", THOUGHT), '\n{"name": "', _json_call
    rests = [parted(name, arguments) for name, arguments in calls.items()]
    script = (
        thinking
        | {THOUGHT: "</think>", "</think>": {WORD: 0.7, "<tool_call>": 0.3}, "<tool_call>": opening}
        | {opening: {rest[0]: 0.5 ** (1 + place) for place, rest in enumerate(rests)}}
    )
    for rest in rests:
        script |= chain(*rest, "</tool_call>")
    return scripted_model(
        folder,
        script,
        template=shared_file(f"templates/{TEMPLATES[call_format]}.jinja").read_text(),
        generation={"do_sample": True, "top_k": 1, "repetition_penalty": 0.2},  # greedy at any temperature
        max_position_embeddings=context,  # a token is a byte
        num_attention_heads=1,
        num_key_value_heads=1,
    )


def _xml_call(name, arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    key, _, rest = values.removeprefix("<parameter=").partition(">\n")
    return f"{name}>\n<parameter=", f"{key}>\n", f"{rest}</function>\n"


def _json_call(name, arguments):
    key, _, rest = json.dumps(arguments, ensure_ascii=False).removeprefix('{"').partition('": "')
    return f'{name}", "arguments": {{"', f'{key}": "', f"{rest}}}\n"

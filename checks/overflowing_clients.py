"""Sends a short and a long prompt through each framework, and writes down what each raised.

test_frameworks.py runs it: python overflowing_clients.py URL OUTPUT
"""

import json
import sys
from functools import partial
from pathlib import Path

import litellm
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

URL, OUTPUT = sys.argv[1:]
SHARED = {"api_key": "unused", "max_retries": 0}


def litellm_chat(model, address, text, stream):
    messages = [{"role": "user", "content": text}]
    return litellm.completion(model, messages, api_base=address, max_tokens=4, stream=stream, **SHARED)


def litellm_responses(text, stream):
    return litellm.responses(
        text, "openai/local", api_base=f"{URL}/v1", max_output_tokens=16, stream=stream, **SHARED
    )


def langchain(kind, address, text, stream, **options):
    model = kind(model="local", base_url=address, max_tokens=4, **SHARED, **options)
    return model.stream(text) if stream else model.invoke(text)


CLIENTS = {
    "litellm chat": partial(litellm_chat, "openai/local", f"{URL}/v1"),
    "litellm responses": litellm_responses,
    "litellm messages": partial(litellm_chat, "anthropic/local", URL),
    "langchain chat": partial(langchain, ChatOpenAI, f"{URL}/v1"),
    "langchain responses": partial(langchain, ChatOpenAI, f"{URL}/v1", use_responses_api=True),
    "langchain messages": partial(langchain, ChatAnthropic, URL),
}


def outcome(client, text, stream):
    """Nothing for an answer. For an error, its message and the names of its classes."""
    try:
        reply = client(text, stream)
        if stream:
            list(reply)
    except Exception as error:
        return [str(error), *(kind.__name__ for kind in type(error).__mro__)]
    return []


outcomes = {
    f"{name} {mode}": {"short": outcome(client, "Hi", stream), "long": outcome(client, "Hi " * 999, stream)}
    for name, client in CLIENTS.items()
    for mode, stream in (("whole", False), ("streamed", True))
}
Path(OUTPUT).write_text(json.dumps(outcomes))

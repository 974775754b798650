"""Uses LangChain's Ollama classes as their documentation does, and prints what came back as JSON.

Its arguments are a scenario, a server's address and a model. test_langchain_ollama.py runs it.
"""

import asyncio
import base64
import json
import operator
import sys
from functools import reduce
from pathlib import Path
from typing import Literal

from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from pydantic import BaseModel


class Verdict(BaseModel):
    mood: Literal["glad", "sad"]


@tool
def weather(city: str) -> str:
    """Gets the weather in a city."""
    return f"Rain in {city}"


def text(**server):
    settings = {"seed": 3, "temperature": 0.9, "num_predict": 60, "validate_model_on_init": True}
    chat, llm = ChatOllama(**server, **settings), OllamaLLM(**server, **settings)
    question = "Why is the sky blue?"
    whole = chat.invoke(question)
    return {
        "texts": [
            whole.content,
            "".join(chunk.content for chunk in chat.stream(question)),
            asyncio.run(chat.ainvoke(question)).content,
            llm.invoke(question),
            "".join(llm.stream(question)),
        ],
        "usage": whole.usage_metadata,
        "mood": chat.with_structured_output(Verdict).invoke("I won! My mood, in JSON?").mood,
    }


def tools(**server):
    chat = ChatOllama(**server, reasoning=True).bind_tools([weather], options={"frequency_penalty": 2})
    history = [HumanMessage("Oslo and Rome?")]
    replies = [chat.invoke(history), reduce(operator.add, chat.stream(history))]
    results = [ToolMessage(weather.invoke(c["args"]), tool_call_id=c["id"]) for c in replies[0].tool_calls]
    replies.append(chat.invoke([*history, replies[0], *results]))
    return [
        {
            "reasoning": reply.additional_kwargs.get("reasoning_content"),
            "text": reply.content,
            "calls": [[call["name"], call["args"]] for call in reply.tool_calls],
            "prompt_tokens": reply.usage_metadata["input_tokens"],
        }
        for reply in replies
    ]


def picture(**server):
    url = f"data:image/png;base64,{base64.b64encode(Path('picture.png').read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": url}, {"type": "text", "text": "What colour is the circle?"}]
    return ChatOllama(**server, temperature=0, num_predict=12).invoke([HumanMessage(parts)]).content


def vectors(**server):
    embedder = OllamaEmbeddings(**server, validate_model_on_init=True)
    texts = ["Cats purr.", "Rain fell in Oslo."]
    return [*embedder.embed_documents(texts), asyncio.run(embedder.aembed_query(texts[0]))]


scenario, url, model = sys.argv[1:]
print(json.dumps(globals()[scenario](base_url=url, model=model)))

"""Queries, and all that a backend says in answer to one."""

import asyncio

from longstride.session.query import Chat, Message, Query

TIMEOUT = 60


def query(prompts, params, **options):
    return Query(prompts, [params] * len(prompts), **options)


def chat(*texts, system=None):
    """The texts are the user's and the assistant's by turns."""
    turns = [Message(("user", "assistant")[at % 2], [text]) for at, text in enumerate(texts)]
    return Chat([Message("system", [system]), *turns] if system else turns)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, TIMEOUT))


async def pieces_of(batches):
    return [piece async for pieces in batches for piece in pieces]


async def events_of(generation):
    """`Started`, and then every piece."""
    async with generation as (started, batches):
        return [started, *await pieces_of(batches)]

"""Chooses each sample's prompt: one of the user's while they last, and then one that the model writes."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from longstride.engine.request import Request
from longstride.errors import RequestError
from longstride.loading.model import Model
from longstride.protocols.cases import Case
from longstride.sampling import SamplingParams
from longstride.session.prompt import encode, make_request
from longstride.session.query import Chat, Message, Query
from longstride.training.samples import CANDIDATES

_ROUNDS = 4  # answers to each of the user's prompts
_HELD_OUT_EVERY = 8
_MAX_HELD_OUT = 32
_PROMPT_TOKENS = 128
_ANSWER_TOKENS = 256

# Left to itself, a chat model asks the few kinds of question that it was tuned on most.
_FIRST_WORDS = (
    *("Who", "What", "When", "Where", "Why", "How", "How many", "Which", "Is", "Can you", "If", "I", "My"),
    *("Write", "Explain", "Describe", "Compare", "List", "Give", "Tell me", "Imagine", "Suggest", "Draft"),
    *("Calculate", "Solve", "Fix", "Implement", "Rewrite", "Summarize", "Translate", "A", "The", "There are"),
)


class Prompts:
    """The samples' prompts. A sample's number decides its prompt and seed, so a resumed run repeats none."""

    def __init__(self, model: Model, cases: Sequence[Case]) -> None:
        self._model = model
        requests = (_unanswered(case).request(model) for case in cases)
        self._own_params = {tuple(request.prompt): request.params for request in requests}
        given = list(self._own_params)
        random.Random(0).shuffle(given)
        # A held-out prompt is answered only once, and so is never trained on.
        self._given = given + [p for at, p in enumerate(given) if not _is_held_out(at)] * (_ROUNDS - 1)
        self._first_round = len(given)
        self.opening = self._opening()

    def is_held_out(self, number: int) -> bool:
        if number < len(self._given):
            return number < self._first_round and _is_held_out(number)
        return _is_held_out(number - len(self._given) + self._first_round)

    def given(self, number: int) -> list[int] | None:
        return list(self._given[number]) if number < len(self._given) else None

    def asking(self, number: int) -> Request:
        """Returns a request that has the model write a user's turn."""
        chooser, tokenizer = random.Random(number), self._model.tokenizer
        words = chooser.choice(_FIRST_WORDS) if chooser.random() < 0.6 or not self.opening else ""
        start = self.opening + tokenizer.encode(words, add_special_tokens=False)
        most = min(_PROMPT_TOKENS, (self._model.context - len(start)) // 2)
        params = _plain(temperature=1, seed=2 * number, max_tokens=max(most, 1))
        return make_request(self._model, start, replace(params, min_tokens=min(4, params.max_tokens or 0)))

    def asked(self, tokens: list[int]) -> list[int] | None:
        """Returns the prompt that the model wrote, after the opening, or None if its template refuses it."""
        tokenizer, ends = self._model.tokenizer, self._model.defaults.eos_tokens
        tokens = tokens[:-1] if tokens[-1] in ends else tokens
        if not tokenizer.has_chat_template:
            return tokens
        try:
            prompt = self._chat(tokenizer.decode(tokens[len(self.opening) :], skip_special=True))
        except RequestError:
            return None
        return prompt if len(prompt) < self._model.context else None

    def answering(self, number: int, prompt: list[int]) -> Request:
        """Returns the request for an answer. Held-out ones are greedy, to show the engine's acceptance."""
        temperature = 0 if self.is_held_out(number) else 0.6
        params = _plain(temperature=temperature, seed=2 * number + 1, max_tokens=_ANSWER_TOKENS)
        if own := self._own_params.get(tuple(prompt)):  # text past a stop is never drafted, so is not learned
            params = replace(params, stop=own.stop, stop_token_ids=own.stop_token_ids)
        return make_request(self._model, prompt, replace(params, logprobs=CANDIDATES))

    def _opening(self) -> list[int]:
        """Returns the tokens that come before a user's first word."""
        tokenizer = self._model.tokenizer
        if not tokenizer.has_chat_template:
            return [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        return shared_start(self._chat("A"), self._chat("z"))

    def _chat(self, text: str) -> list[int]:
        return encode(self._model, Chat([Message("user", [text])]))


def shared_start(one: list[int], other: list[int]) -> list[int]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _unanswered(case: Case) -> Case:
    """Drops the answer with which a log or a fine-tuning set ends a chat, for the model to write again."""
    [chat], [own] = case.query.prompts, case.query.params
    assert isinstance(chat, Chat)
    messages = list(chat.messages)
    while len(messages) > 1 and messages[-1].role == "assistant":
        messages.pop()
    params = SamplingParams(stop=own.stop, stop_token_ids=own.stop_token_ids)
    return replace(case, query=Query([replace(chat, messages=messages, continues=False)], [params]))


def _is_held_out(number: int) -> bool:
    return number % _HELD_OUT_EVERY == 0 and number < _HELD_OUT_EVERY * _MAX_HELD_OUT


def _plain(*, temperature: float, seed: int, max_tokens: int) -> SamplingParams:
    """Returns params that ignore the model's own defaults. Min-p keeps a small model from rambling."""
    return SamplingParams(
        temperature=temperature,
        seed=seed,
        max_tokens=max_tokens,
        top_k=0,
        top_p=1,
        min_p=0.02,
        repetition_penalty=1,
    )

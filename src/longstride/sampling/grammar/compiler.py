"""Compiles and caches grammars, on the caller's thread and never the engine's."""

import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from longstride.errors import GenerationError, RequestError
from longstride.sampling.grammar.source import GrammarSource
from longstride.text import Tokenizer
from longstride.text.workarounds import trial
from longstride.text.workarounds.endless import is_endless
from longstride.text.workarounds.vocabulary import grammar_tokenizer

_TRIAL_SECONDS = 2  # of processor time
_TRIAL_BYTES = 1 << 30
# Five and ten times the defaults, for objects with many keys. masks.py limits the time that they take.
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=10_000, step_max_items=500_000)
_CACHED_GRAMMARS = 64
_CACHED_BYTES = 4 << 20  # of their source


@dataclass(frozen=True)
class Grammar:
    matcher: LLMatcher  # at the start, and never advanced: sequences take copies
    tokenizer: LLTokenizer
    openings: tuple[bytes, ...] = ()  # see GrammarSource


class GrammarCompiler:
    """Compiles one model's grammars. Threads that ask for the same one at once share a compilation."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_tokens: frozenset[int]) -> None:
        self._model_tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._eos_tokens = sorted(eos_tokens)
        self._tokenizer: LLTokenizer | None = None
        self._building = threading.Lock()
        self._cache: OrderedDict[GrammarSource, Future[Grammar]] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def marker_token(self, marker: str) -> int | None:
        """The token that a grammar must name by id to allow `marker`; None if it is ordinary text."""
        token = self._model_tokenizer.token_id(marker)
        return token if token is not None and self._grammar_tokenizer().is_special_token(token) else None

    def compile(self, source: GrammarSource) -> Grammar:
        ours: Future[Grammar] = Future()
        with self._lock:
            future = self._cache.setdefault(source, ours)
            self._cache.move_to_end(source)
            while (
                len(self._cache) > _CACHED_GRAMMARS or sum(len(c.text) for c in self._cache) > _CACHED_BYTES
            ):
                self._cache.popitem(last=False)
        if future is ours:
            try:
                ours.set_result(self._compile(source))
            except BaseException as error:
                with self._lock:
                    self._cache.pop(source, None)
                ours.set_exception(error)
        return future.result()

    def _compile(self, source: GrammarSource) -> Grammar:
        text = _survives_trial(source)
        if source.param == "grammar" and is_endless(text):
            raise source.refusal("it recurses without end, so no text matches it")
        tokenizer = self._grammar_tokenizer()
        matcher = LLMatcher(tokenizer, text, log_level=0, limits=_LIMITS)
        first = matcher.deep_copy()
        first.compute_bitmask()
        if first.is_error():
            raise source.refusal(trial.brief(first.get_error()))
        return Grammar(matcher, tokenizer, tuple(opening.encode() for opening in source.openings))

    def _grammar_tokenizer(self) -> LLTokenizer:
        """The tokenizer for llguidance. It is built on first use, since that takes up to a second."""
        with self._building:
            if self._tokenizer is None:
                if not self._eos_tokens:
                    raise RequestError(
                        "Constrained output needs an end-of-text token, and this model names none."
                    )
                try:
                    self._tokenizer = grammar_tokenizer(
                        self._model_tokenizer, self._vocabulary, self._eos_tokens
                    )
                except ValueError as error:
                    raise RequestError(
                        f"This model's tokenizer cannot be used with a grammar: {error}"
                    ) from error
            return self._tokenizer


def _survives_trial(source: GrammarSource) -> str:
    command = [sys.executable, "-P", trial.__file__, source.format, str(_TRIAL_SECONDS), str(_TRIAL_BYTES)]
    try:
        run = subprocess.run(command, input=source.text.encode(), capture_output=True, check=False)
    except OSError as error:
        raise GenerationError(f"Cannot start the process that checks grammars: {error}.") from error
    if run.returncode < 0:
        reason = f"it is too deep or too complex to compile in {_TRIAL_SECONDS} seconds"
        raise source.refusal(reason, "grammar_too_complex")
    if run.returncode:
        raise source.refusal(trial.brief((run.stdout or run.stderr[-300:]).decode(errors="replace")))
    return run.stdout.decode()

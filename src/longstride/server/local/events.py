"""From the engine's pieces to one query's events."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from longstride.engine.results import Piece
from longstride.engine.sequence import Sequence
from longstride.sampling import TokenLogprob
from longstride.server.backend import (
    Arguments,
    CallBegun,
    CallEnded,
    Event,
    Finished,
    Query,
    RawText,
    ScoredToken,
    Text,
    Thought,
)
from longstride.server.local.progress import Bookmark, Place, Progress
from longstride.text import Tokenizer
from longstride.text.tools import CallArguments, CallEnd, CallStart, Content, ToolParser

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class EventMaker:
    def __init__(
        self, tokenizer: Tokenizer, query: Query, sequences: list[Sequence], parsers: list[ToolParser]
    ) -> None:
        """There is a parser for each sequence, or none at all."""
        self.unfinished = len(sequences)
        self._tokenizer = tokenizer
        self._query = query
        self._sequences = sequences
        self._parsers = parsers
        self._in_call: set[int] = set()
        self._first_token_times: dict[int, float] = {}
        self._steps: Counter[int] = Counter()  # a sequence's own count runs ahead of its pieces
        self._inherited: dict[int, Place] = {}

    def resume(self, bookmark: Bookmark) -> None:
        """Brings the sequences, which have not started, and their parsers to where another engine was."""
        self.unfinished -= len(bookmark.finished)
        for index in bookmark.finished:
            self._sequences[index].ended = True
        self._inherited = bookmark.places
        for index, place in bookmark.places.items():
            self._steps[index] = place.steps
            text = self._sequences[index].inherit(
                place.tokens, cached_tokens=place.cached_tokens, steps=place.steps, drafted=place.drafted
            )
            if self._parsers:
                list(self._parsed(index, text, is_last=False))  # the reader has had these events

    def progress(self, timed_pieces: list[tuple[Piece, float]]) -> Progress:
        """A choice's pieces join into one event, so a reader that lags gets fewer and larger chunks."""
        events: list[Event] = []
        places: dict[int, Place] = {}
        by_choice: dict[int, list[tuple[Piece, float]]] = {}
        for timed in timed_pieces:
            by_choice.setdefault(timed[0].index, []).append(timed)
        for index, pieces in by_choice.items():
            if index not in self._first_token_times:
                earlier = self._inherited.get(index)
                self._first_token_times[index] = pieces[0][1] - (earlier.decode_seconds if earlier else 0)
                if self._query.echo and not earlier:
                    events.append(self._echo(index))
            text = "".join([piece.text for piece, _ in pieces])
            logprobs = [self._scored(token) for piece, _ in pieces for token in piece.logprobs or ()]
            last, last_time = pieces[-1]
            seconds = last_time - self._first_token_times[index]
            if reasoning := "".join([piece.reasoning for piece, _ in pieces]):
                events.append(Thought(index, reasoning))
            if self._parsers:
                events += [Text(index, "", logprobs)] if logprobs else []
                events += self._parsed(index, text, is_last=last.completion is not None)
            elif text or logprobs:
                events.append(Text(index, text, logprobs))
            if result := last.completion:
                self.unfinished -= 1
                events.append(
                    Finished(
                        index,
                        "length" if index in self._in_call else result.finish_reason,
                        result.stop_reason,
                        len(result.token_ids),
                        result.cached_tokens,
                        result.speculation,
                        seconds,
                        result.reasoning_tokens,
                        result.accepted_prediction_tokens,
                        result.rejected_prediction_tokens,
                    )
                )
            else:
                places[index] = self._place(index, [piece for piece, _ in pieces], seconds)
        return Progress(events, places)

    def _place(self, index: int, pieces: list[Piece], seconds: float) -> Place:
        self._steps[index] += len(pieces)
        sequence, tokens = self._sequences[index], [token for piece in pieces for token in piece.token_ids]
        return Place(tokens, sequence.cached_tokens or 0, self._steps[index], sequence.drafted, seconds)

    def _parsed(self, index: int, text: str, *, is_last: bool) -> Iterator[Event]:
        parser = self._parsers[index]
        for event in parser.push(text) + (parser.flush() if is_last else []):
            match event:
                case Content():
                    yield Text(index, event.text, [])
                case CallStart():
                    self._in_call.add(index)
                    yield CallBegun(index, event.name)
                case CallArguments():
                    yield Arguments(index, event.json_fragment)
                case CallEnd():
                    self._in_call.discard(index)
                    yield CallEnded(index)

    def _echo(self, index: int) -> Text:
        # The engine has finished with a sequence's prompt logprobs by the time that it sends a piece.
        sequence, prompt = self._sequences[index], self._query.prompts[index // self._query.params.n]
        tokens = sequence.request.prompt
        text = prompt.text if isinstance(prompt, RawText) else self._tokenizer.decode(tokens)
        if sequence.prompt_logprobs is None:
            return Text(index, text, [])
        scored = [
            self._scored(logprob or token, shows_special=True)
            for token, logprob in zip(tokens, sequence.prompt_logprobs, strict=True)
        ]
        # A BOS or a space that the tokenizer put first is not in the text.
        excess = sum(token.characters for token in scored) - len(text)
        for place, token in enumerate(scored):
            if excess <= 0:
                break
            scored[place] = replace(token, characters=max(0, token.characters - excess))
            excess -= token.characters
        return Text(index, text, scored)

    def _scored(self, token: TokenLogprob | int, *, shows_special: bool = False) -> ScoredToken:
        tokenizer = self._tokenizer
        token_id = token if isinstance(token, int) else token.id
        data = tokenizer.token_bytes(token_id)
        shown = shows_special or not tokenizer.is_special(token_id)
        characters = len(data.translate(None, _CONTINUATION_BYTES)) if shown else 0
        if isinstance(token, int):
            return ScoredToken(tokenizer.token_text(token), data, characters, None)
        return ScoredToken(token.text, data, characters, token.logprob, tuple(map(self._scored, token.top)))

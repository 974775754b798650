"""The tokenizer: prompts and conversations to token ids, and ids to bytes and text."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import tokenizers

from longstride.checkpoints import Checkpoint, GgufCheckpoint
from longstride.errors import RequestError
from longstride.text.detokenizer import Detokenizer
from longstride.text.files import read_folder
from longstride.text.gguf_tokenizer import read_gguf
from longstride.text.guard import SpecialTokenGuard, new_marker
from longstride.text.messages import Markup, check_text, map_strings
from longstride.text.picture_marks import PictureMarks
from longstride.text.template import ChatTemplate

# Some publishers leave role markers of this shape unflagged, though a message could forge a turn with one.
_ROLE_MARKER = re.compile(r"<[|｜][^<>\s]+?[|｜]>")


class Tokenizer:
    """Safe to share between threads: after construction only caches change, and any thread may fill them."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        special_tokens: Mapping[str, str] | None = None,
        chat_template: str | Mapping[str, str] | None = None,
    ) -> None:
        """Takes over `backend`. `special_tokens` maps names such as `bos_token` to their text."""
        # Only the batch calls release the GIL. Left alone they start a thread per core, which would
        # compete with the kernels, and this variable is the library's only switch.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._detokenizer = Detokenizer(backend)
        added = backend.get_added_tokens_decoder()
        self._special_texts = {token: entry.content for token, entry in added.items() if entry.special}
        self._added = frozenset(added)
        self._bytes: dict[int, bytes] = {}
        self._plain_guards: dict[tuple[int, ...], SpecialTokenGuard] = {}

        names = special_tokens or {}
        sources = {"default": chat_template} if isinstance(chat_template, str) else chat_template
        self.template = ChatTemplate(sources, names) if sources else None
        markers = {text for source in (sources or {}).values() for text in _ROLE_MARKER.findall(source)}
        # A template may leave a call's markers to the tool format, and so never name them.
        markers.update(
            e.content for e in added.values() if "tool" in e.content and _ROLE_MARKER.fullmatch(e.content)
        )
        self._guarded_texts = {
            t: entry.content for t, entry in added.items() if entry.special or entry.content in markers
        }

        ids = {name: backend.token_to_id(text) for name, text in names.items()}
        self.bos_token_id: int | None = ids.get("bos_token")
        self.eos_token_id: int | None = ids.get("eos_token")
        self.pad_token_id: int | None = ids.get("pad_token")
        self.vocab_size: int = max(
            backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1
        )
        self.has_chat_template = self.template is not None
        self.tool_template_source = self.template.tool_source if self.template else ""
        self.strips_leading_space = self._detokenizer.strips_leading_space

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, chat_template: str | None = None) -> "Tokenizer":
        """Reads a model's tokenizer. A `chat_template` takes the place of all the model's own."""
        adapter = checkpoint.adapter  # it may have been trained with another template or stop token
        tuned = adapter.folder if adapter and adapter.has_tokenizer else None
        backend, special_tokens, templates = (
            read_gguf(checkpoint.vocabulary)
            if isinstance(checkpoint, GgufCheckpoint) and not tuned
            else read_folder(tuned or checkpoint.folder)
        )
        chosen = chat_template or templates or checkpoint.presets.fallback_template
        return cls(backend, special_tokens=special_tokens, chat_template=chosen)

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        backend, special_tokens, templates = read_folder(folder)
        return cls(backend, special_tokens=special_tokens, chat_template=templates)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encodes a raw prompt, in which special-token text gives the special token."""
        check_text(text, "prompt")
        encoding = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
        ids: list[int] = encoding.ids
        # The mask is set only for tokens that the tokenizer added, so this is a BOS before the text's own.
        if len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]:
            del ids[0]
        return ids

    def encode_plain(self, text: str, markers: tuple[int, ...]) -> list[int]:
        """Encodes text from the middle of a document: with no BOS, no dummy space, and no control token.

        `markers` are control tokens that may not be flagged as special, as Qwen's for infill are not.
        """
        if (guard := self._plain_guards.get(markers)) is None:
            texts = {token: self._backend.id_to_token(token) or "" for token in (*self._added, *markers)}
            controls = {t: text for t, text in texts.items() if t in markers or _ROLE_MARKER.fullmatch(text)}
            guard = self._plain_guards[markers] = SpecialTokenGuard(
                self._backend, self._guarded_texts | controls
            )
        if not self.strips_leading_space:
            return guard.encode_plain(text)
        # The dummy space goes before a control character, which merges with nothing, and both are cut off.
        return guard.encode_plain(f"\x01{text}")[len(guard.encode_plain("\x01")) :]

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
        answer_start: str | Markup = "",
        pictures: PictureMarks | None = None,
    ) -> list[int]:
        """Encodes a conversation. Special tokens, BOS included, come from the template alone.

        `answer_start` is text that opens the answer, for the model to continue. `pictures` are those whose
        marks are in the messages.
        """
        if self.template is None:
            raise RequestError(
                "This model has no chat template. Give it one with --chat-template, or give it a raw prompt, "
                "with `--raw` or `complete`, or at /v1/completions.",
                "messages",
                "no_chat_template",
            )
        marker = new_marker()
        mark = partial(self._guard.mark, marker=marker)
        prompt = self.template.render(
            map_strings(
                pictures.as_parts(messages, self.template) if pictures else messages, mark, "messages"
            ),
            map_strings(tools, mark, "tools"),
            add_generation_prompt,
            map_strings(template_kwargs or {}, mark, "template_kwargs"),
            marker,
        )
        start = map_strings(answer_start, mark, "messages")
        if start and "</think>" not in start and prompt.endswith("<think>\n"):
            prompt += "\n</think>\n\n"  # or the model would take the answer for the start of its reasoning
        prompt = check_text(prompt + start, "messages")
        return self._guard.encode(pictures.expand(prompt) if pictures else prompt, marker)

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        """The text that `ids` spell from the start of a text. Invalid UTF-8 becomes U+FFFD."""
        if skip_special:
            ids = (token for token in ids if token not in self._special_texts)
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_leading_space else text

    def token_bytes(self, token: int) -> bytes:
        """The token's exact bytes. An id past the vocabulary, which a padded model can emit, has none."""
        data = self._bytes.get(token)
        if data is None:
            if token < 0:
                raise RequestError(f"Token id {token} is negative.")
            if token >= self.vocab_size:
                return b""
            if token in self._special_texts:
                data = self._special_texts[token].encode()
            else:
                data = self._detokenizer.bytes_of(self._backend.id_to_token(token) or "")
            self._bytes[token] = data
        return data

    def token_text(self, token: int) -> str:
        r"""A label for logprobs. Part of a character shows as `\xe6`, so that alternatives stay distinct."""
        return self.token_bytes(token).decode(errors="backslashreplace")

    def token_id(self, text: str) -> int | None:
        """The one token that is written `text` in the vocabulary, if there is one."""
        token: int | None = self._backend.token_to_id(text)
        return token

    def base_vocabulary(self) -> dict[str, int]:
        """Each token's id, up to the last that is not an added one: formats differ on where those belong."""
        vocabulary: dict[str, int] = self._backend.get_vocab(with_added_tokens=False)
        added, last = self._backend.get_added_tokens_decoder(), max(vocabulary.values(), default=-1)
        while last in added:
            vocabulary.pop(added[last].content, None)
            last -= 1
        return vocabulary

    def to_json(self) -> str:
        """As tokenizer.json would hold it."""
        text: str = self._backend.to_str()
        return text

    def is_special(self, token: int) -> bool:
        return token in self._special_texts

    def is_added(self, token: int) -> bool:
        """Whether it is a marker of the publisher's, special or not, and no learned piece of text."""
        return token in self._added

    @cached_property
    def _guard(self) -> SpecialTokenGuard:
        return SpecialTokenGuard(self._backend, self._guarded_texts)

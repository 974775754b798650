"""Fill in the middle: the prompt with which a code model writes what lies between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from longstride.text.messages import check_text
from longstride.text.tokenizer import Tokenizer

# The tokens that go before the prefix, the suffix and the middle.
_CODE_LLAMA = ("▁<PRE>", "▁<SUF>", "▁<MID>")
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite Code
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _CODE_LLAMA,
)
_REPOSITORY_STARTS = ("<|repo_name|>", "<repo_name>")
_FILE_STARTS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# A middle ends as a document does, which a chat model's own stop tokens may leave out.
_ENDS = (
    "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|EOT|>", "▁<EOT>",
    "<|fim_pad|>", "<fim_pad>", "<|reponame|>", "<reponame>", "<|filename|>", "<filename>",
)  # fmt: skip


@dataclass(frozen=True)
class InfillFormat:
    """A model's tokens for filling in the middle."""

    tokenizer: Tokenizer
    prefix: int
    suffix: int
    middle: int
    spaces_prefix: bool  # Code Llama's prefix is encoded as the start of a text, and its suffix is not

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> Self | None:
        for texts in _SPELLINGS:
            match _tokens(tokenizer, texts):
                case [prefix, suffix, middle]:
                    return cls(tokenizer, prefix, suffix, middle, texts is _CODE_LLAMA)
        return None

    @cached_property
    def markers(self) -> tuple[int, ...]:
        """The tokens that give a prompt its shape. Any of them ends an answer, and no user's text has one."""
        others = _tokens(self.tokenizer, (*_REPOSITORY_STARTS, *_FILE_STARTS, *_ENDS))
        return self.prefix, self.suffix, self.middle, *others

    def encode(
        self,
        prefix: str,
        suffix: str,
        files: Sequence[tuple[str, str]] = (),
        *,
        add_special_tokens: bool = True,
    ) -> list[int]:
        """`files` are other files' names and texts. They go first, to stay cached as the user types."""
        bos, prefix = self.tokenizer.bos_token_id, check_text(prefix, "prompt")
        tokens = (
            [bos] if bos is not None and add_special_tokens and self.tokenizer.encode("")[:1] == [bos] else []
        )
        tokens += self._context(files) if files else []
        tokens += [self.prefix, *self._text(f" {prefix}" if prefix and self.spaces_prefix else prefix)]
        return [*tokens, self.suffix, *self._text(check_text(suffix, "suffix")), self.middle]

    def prefix_last(self, prompt: list[int]) -> list[int]:
        """Returns a prompt's tokens with the prefix moved to the end, since that is the text that goes on."""
        start, end = prompt.index(self.prefix), prompt.index(self.suffix)
        return prompt[:start] + prompt[end:] + prompt[start:end]

    def _context(self, files: Sequence[tuple[str, str]]) -> list[int]:
        """Requests name neither the repository nor the file in hand, so those get plain names."""
        texts = [check_text(f"{name}\n{text}", "input_extra") for name, text in files]
        repository, file = (_tokens(self.tokenizer, each)[:1] for each in (_REPOSITORY_STARTS, _FILE_STARTS))
        if not file:
            return self._text("".join(f"{text}\n\n" for text in texts))
        tokens = [*repository, *self._text("project\n")] if repository else []
        for text in (*texts, "untitled\n"):
            tokens += [*file, *self._text(text)]
        return tokens

    def _text(self, text: str) -> list[int]:
        return self.tokenizer.encode_plain(text, self.markers)


class IndentLimit:
    """Ends a text where a line after its first starts with too few spaces and tabs."""

    def __init__(self, least: int) -> None:
        self.reached = False
        self._least = least
        self._indent: int | None = None  # of the line so far, while it is blank

    def push(self, text: str) -> str:
        """Returns the part of the text that comes before the end."""
        for at, character in enumerate("" if self.reached else text):
            if character == "\n":
                self._indent = 0
            elif self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and character != "\r":
                self.reached, self._indent = self._indent < self._least, None
                if self.reached:
                    return text[:at]
        return "" if self.reached else text


def _tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> list[int]:
    return [token for token in map(tokenizer.token_id, texts) if token is not None]

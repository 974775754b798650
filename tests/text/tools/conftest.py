import json
import random
from functools import cache, cached_property

import llguidance
import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from longstride.text import Tokenizer
from longstride.text.parts import Text, ToolCall, join_parts, text_of
from longstride.text.tools import find_tool_format
from tests.support.templates import NAMES, chat_template
from tests.support.tokens import CHATML

TEMPLATES = {
    "qwen2.5": "Qwen-Qwen2.5-7B-Instruct",
    "qwen3": "Qwen-Qwen3-0.6B",
    "qwen3.5": "Qwen3.5-4B",
    "llama": "meta-llama-Llama-3.2-3B-Instruct",
    "mistral": "mistralai-Mistral-Nemo-Instruct-2407",
    "gemma": "google-gemma-4-31B-it",
}
# The families that bring a grammar of their own, each with whether its markers are tokens.
GRAMMARS = {"gpt-oss": True, "mistral-3.2": True, "lfm2": True, "r1": False, "phi4-mini": True}
ENDS = ["</s>", "<|im_end|>", "<|eot_id|>", "<|tool_response>"]
ENDS += ["<|call|>", "<|end|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|return|>"]
MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "<|tool_call>", "<tool_call|>"]
MARKERS += ['<|"|>', "[CALL_ID]", "[ARGS]", "<|tool_call_start|>", "<|tool_call_end|>", "<|tool_call|>"]
MARKERS += ["<|/tool_call|>", "<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"]
# Plain tokens that span the formats' boundaries, so that random walks meet them.
PIECES = [
    "\n</parameter>",
    "\n</parameter>\n",
    "</function>",
    '<|"|',
    "|>",
    "<tool_call",
    "<|tool_call",
    ">\n",
]
PIECES += ["[TOOL_CALLS", '{"name": "', '"}', '", "', "null", "None", "true", "12", "call:", "<parameter="]


class Model:
    """A template on a byte-level tokenizer, whose markers are special tokens or else plain text."""

    def __init__(self, name, template, special):
        self.name = name
        level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        entries = sorted(level.alphabet())
        entries += [level.pre_tokenize_str(piece)[0][0] for piece in PIECES + ([] if special else MARKERS)]
        backend = tokenizers.Tokenizer(models.BPE({entry: n for n, entry in enumerate(entries)}, []))
        backend.pre_tokenizer, backend.decoder = level, decoders.ByteLevel()
        backend.add_special_tokens(["<s>", *ENDS, *HARMONY])
        if special:  # as in Qwen, whose markers are special to llguidance alone
            backend.add_tokens(MARKERS[:2])
            backend.add_special_tokens(MARKERS[2:])
        self.spell = lambda marker: backend.token_to_id(marker) if special or marker in HARMONY else None
        self.eos = backend.token_to_id("</s>")
        self.vocabulary = llguidance.LLTokenizer(backend.to_str(), eos_token=self.eos)
        names = {"bos_token": "<s>", "eos_token": "</s>"}
        self.tokenizer = Tokenizer(backend, special_tokens=names, chat_template=template)
        self.format = find_tool_format(self.tokenizer)

    def prompt(self, messages, tools):
        return self.tokenizer.decode(self.format.encode_chat(messages, tools))

    def written(self, *calls):
        """The template's own text for a reply that makes these (name, arguments) calls."""
        made = [
            {"id": f"id{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for n, (name, arguments) in enumerate(calls)
        ]
        history = [
            {"role": "user", "content": "QUESTION"},
            {"role": "assistant", "content": "", "tool_calls": made},
        ]
        text = self.prompt(history, []).partition("QUESTION")[2]
        text = text[text.index('{"name"' if self.name == "llama" else self.format.opener) :]
        return text[: min(text.index(end) for end in ENDS if end in text)]

    def matcher(self, tools, required=True, parallel=True, **options):
        grammar = self.format.grammar(
            tools, required=required, parallel=parallel, spell=self.spell, **options
        )
        matcher = llguidance.LLMatcher(self.vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, matcher, text, spelled_out=False):
        matcher = matcher.deep_copy()
        pieces = text if spelled_out else [text]
        tokens = [token for piece in pieces for token in self.tokenizer.encode(piece)]
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def walk(self, matcher, seed, limit=600):
        """A random reply, and whether it finished. It favours punctuation, which tests the most."""
        matcher, rng, tokens = matcher.deep_copy(), random.Random(seed), []
        while len(tokens) < limit:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), matcher.get_error()
            allowed = np.flatnonzero(mask)
            token = rng.choices(allowed.tolist(), cum_weights=self.weights[allowed].cumsum())[0]
            if token == self.eos:
                assert matcher.is_accepting()
                break
            assert matcher.consume_token(token)
            tokens.append(token)
        return self.tokenizer.decode(tokens), len(tokens) < limit

    @cached_property
    def weights(self):
        texts = [self.tokenizer.token_bytes(token) for token in range(self.tokenizer.vocab_size)]
        return np.array([40 if len(text) > 1 or text in b'"{}[],:>\n\\' else 1 for text in texts])

    def events(self, tools, *chunks, **options):
        parser = self.format.parser(tools, **options)
        return join_parts([event for chunk in chunks for event in parser.push(chunk)] + parser.flush())

    def parse(self, tools, text, **options):
        """The content, and the finished calls as (name, arguments)."""
        parts = self.events(tools, text, **options)
        calls = [part for part in parts if isinstance(part, ToolCall) and part.complete]
        return text_of(parts, Text), [(call.name, json.loads(call.text)) for call in calls]


@cache
def load(name, special=True):
    if name == "generic":
        return Model(name, CHATML, special)
    return Model(name, chat_template(TEMPLATES.get(name, name)), special)


@pytest.fixture(scope="session")
def named():
    return load


@pytest.fixture(params=[*TEMPLATES, *GRAMMARS, "generic"])
def model(request):
    return load(request.param)


@pytest.fixture(params=[*TEMPLATES, *NAMES, "generic"])
def templated(request):
    """Every template, for the tests of prompts."""
    return load(request.param)


@pytest.fixture(
    params=[(name, special) for name in [*TEMPLATES, "generic"] for special in (True, False)]
    + list(GRAMMARS.items()),
    ids=lambda param: f"{param[0]}-{'tokens' if param[1] else 'text'}",
)
def spelled(request):
    return load(*request.param)


@pytest.fixture(params=["qwen3.5", "gemma", "lfm2"])
def raw(request):
    """The formats whose arguments are not JSON."""
    return load(request.param)

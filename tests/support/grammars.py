"""Constraints to try, each with a judge that owes nothing to llguidance, and ways to run them."""

import json
import re

import jsonschema

from longstride import SamplingParams
from longstride.session.prompt import make_request
from longstride.speculation.drafters.protocol import Drafter
from longstride.speculation.tree import ROOT, Odds
from tests.support.engine import Recorded


def record(**properties):
    """The schema of an object with exactly these properties."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def valid_under(schema):
    return lambda text: jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


def _matching(pattern):
    return re.compile(pattern).fullmatch


def _balanced(text):
    while "()" in text:
        text = text.replace("()", "")
    return not text


ORDER = record(
    name={"type": "string", "maxLength": 5},
    size={"enum": ["small", "smaller", "große 🦊"]},
    counts={"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 300}, "maxItems": 3},
    gift={"type": ["boolean", "null"]},
)
TREE = record(kids={"type": "array", "items": {"$ref": "#"}, "maxItems": 2})

CONSTRAINTS = {
    "schema": ({"json_schema": ORDER}, valid_under(ORDER)),
    "schema as text": ({"json_schema": json.dumps(ORDER, indent=2)}, valid_under(ORDER)),
    "recursive schema": ({"json_schema": TREE}, valid_under(TREE)),
    "any object": ({"json_schema": {"type": "object"}}, valid_under({"type": "object"})),
    "regex": ({"regex": r"id-[0-9]{2,4}(/é+)?"}, _matching(r"id-[0-9]{2,4}(/é+)?")),
    "choice": ({"choice": ["yes", "yes sir", "no", "漢"]}, _matching("yes|yes sir|no|漢")),
    "lark": ({"grammar": 'start: pair+\npair: "(" pair? ")"'}, _balanced),
    "gbnf": (
        {"grammar": 'root ::= item (", " item)*\nitem ::= [a-c]{2}'},
        _matching("[a-c]{2}(, [a-c]{2})*"),
    ),
    # These two cannot roll back.
    "stop lexeme": (
        {"grammar": 'start: "say " word "done"\nword[stop=";"]: /[a-d]*/'},
        _matching("say [a-d]*;done"),
    ),
    "max_tokens lexeme": (
        {"grammar": 'start: "say " word "!!"\nword[max_tokens=4]: /[a-z]*/'},
        _matching("say [a-z]{0,4}!!"),
    ),
}


def ask(rig, prompt, *, truth=(), **settings):
    """Runs a prompt as a chat's, so that the answer may hold reasoning."""
    params = SamplingParams(**{"seed": 0, "temperature": 0, "max_tokens": 60} | settings)
    request = make_request(rig.model, rig.model.tokenizer.encode(prompt), params, starts_text=True)
    sequence = Recorded(rig.model, request, 0, list(truth))
    rig.engine.add(sequence)
    rig.finish()
    return sequence


class GuessOnce(Drafter):
    """Guesses one chain of tokens, when the answer is `after` tokens long."""

    name = "once"

    def __init__(self, after, tokens):
        self.after, self.tokens, self.odds = after, tokens, Odds([0.9])

    def propose(self, drafts, floor):
        for draft in drafts:
            if len(draft.subject.tokens) - draft.subject.prompt_length == self.after:
                node = ROOT
                for token in self.tokens:
                    node = draft.tree.add(node, token, self.name, self.odds, 0)

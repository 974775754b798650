"""A server that tells a test which prompts it answered, on any route and for any client."""

import json
from typing import NamedTuple

from tests.server.harness import Server, patched

_MARK = "<answered>"
_LOGGING = f"""
import json, sys
from longstride.protocols.reply import Reply
extensions = Reply.extensions  # every finished reply has them
def logged(self):
    line = json.dumps([self.id, self.started.prompts[0], self.usage().cached])
    sys.stderr.write("{_MARK}" + line + "\\n")  # at once, since the request log writes from another thread
    return extensions(self)
Reply.extensions = logged
"""


class Prompt(NamedTuple):
    text: str
    length: int
    cached: int


class PromptServer(Server):
    def __init__(self, model, *flags):
        super().__init__(model, "--threads", "1", *flags, command=patched(_LOGGING))

    def prompts(self, last=0):
        """The prompts of all the finished answers, or of the last few."""
        lines = filter(None, (line.partition(_MARK)[2] for line in self.log.splitlines()))
        by_id = {name: (tokens, cached) for name, tokens, cached in map(json.loads, lines)}
        return [
            Prompt(self.post("/detokenize", {"tokens": tokens})["prompt"], len(tokens), cached)
            for tokens, cached in list(by_id.values())[-last:]
        ]

    @property
    def prompt(self):
        """The text of the latest."""
        return self.prompts(1)[0].text

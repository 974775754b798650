"""A loaded model: its programs, and all that is known of how it reads and writes."""

from dataclasses import dataclass, field
from functools import cached_property

from longstride.checkpoints.checkpoint import Presets
from longstride.engine.scheduler import Limits
from longstride.graph import Program
from longstride.loading.disk import DiskIdentity
from longstride.loading.vision import NoVision, Vision
from longstride.sampling import SamplingDefaults
from longstride.sampling.grammar import GrammarCompiler
from longstride.text import Tokenizer
from longstride.text.infill import InfillFormat
from longstride.text.reasoning import ReasoningStyle
from longstride.text.template_traits import Traits
from longstride.text.tools import ToolFormat


@dataclass(frozen=True)
class DraftModel:
    program: Program
    context: int


@dataclass(frozen=True)
class Model:
    name: str
    program: Program
    limits: Limits
    tokenizer: Tokenizer
    defaults: SamplingDefaults
    suppressed: list[int]  # tokens that its publisher rules out
    context: int
    context_advice: str  # for errors: how to get a longer one, if the model has more
    grammars: GrammarCompiler
    reasoning_style: ReasoningStyle | None
    tool_format: ToolFormat
    draft: DraftModel | None
    head: Program | None  # multi-token prediction, in `program`'s cache
    drafter: str | None = None  # the name of a draft model or head from outside the checkpoint
    presets: Presets = field(default_factory=Presets)
    vision: Vision | NoVision = field(default_factory=NoVision)
    disk_identity: DiskIdentity | None = None  # if a disk cache was asked for

    @cached_property
    def traits(self) -> Traits:
        return Traits.find(self.tokenizer, tools=False)

    @cached_property
    def tool_traits(self) -> Traits:
        """A template may take other histories when it is given tools."""
        return Traits.find(self.tokenizer, tools=True)

    @cached_property
    def infill(self) -> InfillFormat | None:
        return InfillFormat.find(self.tokenizer)

    @cached_property
    def adapters(self) -> dict[str, str]:
        """The digest of each adapter that a request may name."""
        return {name: one.digest for name, one in self.program.adapters.items() if name is not None}

    @property
    def programs(self) -> list[Program]:
        return [
            program for program in (self.program, self.draft and self.draft.program, self.head) if program
        ]

"""The engine's options: named alike on every command and in Python."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeAlias

from longstride import _native, machine
from longstride.checkpoints.scheme import WEIGHT_FORMATS
from longstride.defaults import DEFAULT_DISK_CACHE_SIZE
from longstride.errors import OptionError
from longstride.speculation.drafters.callable import DraftFunction
from longstride.text.template import check_template

# In the order that they run, after users' own. The last four build on the guesses of those before them.
_BUILT_IN_DRAFTERS = ("lookup", "prediction", "recycle", "grammar", "mtp", "model")
# A branch, tag or commit. It becomes part of a path in the Hub's cache, which it must not lead out of.
_REVISION = re.compile(r"(?!/|.*\.\.)[^\s\\\x00-\x1f\x7f]{1,200}")
_ADAPTER_NAME = re.compile(r"[^\s=]{1,200}")

_Source: TypeAlias = str | os.PathLike[str]
# Adapters by name, or as the flag takes them: "NAME=PATH", or a path alone for one that is always applied.
LoraOption: TypeAlias = _Source | Sequence[_Source] | Mapping[str, _Source] | None


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    revision: str | None = None
    lora: LoraOption = None
    mmproj: str | os.PathLike[str] | None = "auto"  # None is "none". A PathLike is never a keyword
    weights: str = "auto"
    kv: str = "auto"
    threads: int | None = None
    context: int | None = None
    cache_memory: int | str | None = None
    disk_cache: str | os.PathLike[str] | None = None
    disk_cache_size: int | str = DEFAULT_DISK_CACHE_SIZE
    drafters: str | DraftFunction | Sequence[str | DraftFunction] = "auto"
    draft: str | os.PathLike[str] | None = "auto"  # None is "none". A PathLike is never a keyword
    max_draft: int | None = None
    chat_template: str | None = None  # Jinja source

    def __post_init__(self) -> None:
        """Refuses bad options before anything is downloaded."""
        if self.revision is not None and not (
            isinstance(self.revision, str) and _REVISION.fullmatch(self.revision)
        ):
            raise OptionError(f"revision must be a branch, a tag or a commit, not {self.revision!r}.")
        if self.weights not in ("auto", *WEIGHT_FORMATS):
            raise OptionError(f"weights must be auto, q8, q4 or bf16, not {self.weights!r}.")
        if self.kv not in ("auto", "q8", "f16"):
            raise OptionError(f"kv must be auto, q8 or f16, not {self.kv!r}.")
        for name, low, high in (("threads", 1, 1024), ("context", 2, 1 << 30), ("max_draft", 0, 128)):
            value = getattr(self, name)
            is_integer = isinstance(value, Integral) and not isinstance(value, bool)
            if value is not None and not (is_integer and low <= value <= high):
                raise OptionError(f"{name} must be an integer from {low} to {high}, not {value!r}.")
        self.adapter_sources()
        self.cache_bytes()
        self.disk_cache_bytes()
        if self.disk_cache is not None and not (
            isinstance(self.disk_cache, str | os.PathLike) and self.disk_cache
        ):
            raise OptionError(f"disk_cache must be the path of a folder, not {self.disk_cache!r}.")
        if not isinstance(self.draft, str | os.PathLike | None):
            raise OptionError(f"draft must be auto, none, or a model's name or path, not {self.draft!r}.")
        if not isinstance(self.mmproj, str | os.PathLike | None) or self.mmproj == "":
            raise OptionError(f"mmproj must be auto, none, or a GGUF file's path, not {self.mmproj!r}.")
        if "model" in self.drafter_choices(auto=False) and self.draft in (None, "none"):
            raise OptionError("The drafter 'model' needs a draft model: name one with --draft, or draft=.")
        if self.chat_template is not None:
            check_template(self.chat_template)
        instruction_set()

    def adapter_sources(self) -> dict[str | None, _Source]:
        """Each adapter's path or id, by its name. The one under None serves the requests that name none."""
        given, sources = self.lora, dict[str | None, _Source]()
        items = given if isinstance(given, list | tuple) else [] if given is None else [given]
        for name, source in given.items() if isinstance(given, Mapping) else map(_named, items):
            if not (isinstance(source, str | os.PathLike) and source):
                raise OptionError(f"lora must give each adapter's folder or Hugging Face id, not {source!r}.")
            if name is not None and not (
                isinstance(name, str) and _ADAPTER_NAME.fullmatch(name) and name.isprintable()
            ):
                raise OptionError(
                    f"An adapter's name must be 1 to 200 characters, with no space or '=', not {name!r}."
                )
            if name is None and None in sources:
                raise OptionError("Only one adapter can go without a name. Give the others one: NAME=PATH.")
            if name in sources:
                raise OptionError(f"Two adapters are named {name!r}.")
            sources[name] = source
        if len(sources) >= _native.MAX_ADAPTERS:
            raise OptionError(
                f"There are {len(sources)} adapters, but the limit is {_native.MAX_ADAPTERS - 1}."
            )
        return sources

    def with_adapters(self, sources: Mapping[str | None, _Source]) -> "EngineOptions":
        """The inverse of `adapter_sources`."""
        return replace(
            self,
            lora=tuple(one if name is None else f"{name}={os.fspath(one)}" for name, one in sources.items()),
        )

    def weight_format(self) -> _native.Format | None:
        """None leaves it to each tensor."""
        return None if self.weights == "auto" else _native.Format[self.weights]

    def kv_format(self) -> _native.KvFormat:
        """The cache's format. `auto` leaves attention in floats only for a model whose weights are."""
        automatic = "f16" if self.weights == "bf16" else "q8"
        return _native.KvFormat[automatic if self.kv == "auto" else self.kv]

    def cache_bytes(self) -> int | None:
        return None if self.cache_memory is None else machine.parse_size(self.cache_memory)

    def disk_cache_bytes(self) -> int:
        return machine.parse_size(self.disk_cache_size)

    def make_runtime(self) -> _native.Runtime:
        threads = int(self.threads or machine.usable_threads())
        if _native.instruction_sets() == ["portable"]:
            logging.getLogger("longstride").warning(
                "This processor has neither AVX2 nor NEON's dot products, so only the portable kernels can "
                "run, and they are many times slower. In a virtual machine, expose the host's features."
            )
        try:
            return _native.Runtime(instruction_set(), threads)
        except RuntimeError as error:
            raise OptionError(f"Cannot start {threads} threads: {error}.") from error

    def speculates(self) -> bool:
        return self.max_draft != 0 and bool(self.drafter_choices())

    def named_draft(self) -> str | os.PathLike[str] | None:
        """Returns the draft model or head that the user named, if any."""
        return None if self.draft in ("auto", "none") else self.draft

    def named_mmproj(self) -> str | os.PathLike[str] | None:
        """Returns the vision encoder's file that the user named, if any."""
        return None if self.mmproj in ("auto", "none") else self.mmproj

    def insists_on_draft(self) -> bool:
        """Whether `drafters` names one that needs weights, so that going without them is an error."""
        return any(choice in ("mtp", "model") for choice in self.drafter_choices(auto=False))

    def wanted_drafters(self) -> list[str | DraftFunction]:
        return self.drafter_choices() if self.speculates() else []

    def drafter_choices(self, *, auto: bool = True) -> list[str | DraftFunction]:
        """`auto` stands for every built-in drafter, whether or not the model has it; or else for none."""
        given = self.drafters
        items = (
            given.split(",") if isinstance(given, str) else given if isinstance(given, Sequence) else [given]
        )
        choices: list[str | DraftFunction] = []
        for item in items:
            name = item.strip() if isinstance(item, str) else None
            if name == "auto":
                choices += _BUILT_IN_DRAFTERS if auto else ()
            elif name in _BUILT_IN_DRAFTERS:
                choices.append(name)
            elif callable(item):
                choices.append(item)
            elif name != "none" or len(items) > 1:
                names = ", ".join(_BUILT_IN_DRAFTERS)
                raise OptionError(f"drafters must be auto, none, or some of: {names}. {item!r} does not fit.")
        named = [name for name in _BUILT_IN_DRAFTERS if name in choices]
        return [*(choice for choice in choices if not isinstance(choice, str)), *named]


def _named(item: object) -> tuple[str | None, Any]:
    """Splits NAME=PATH. Sweeps give folders names such as lr=1e-4, so a path that exists stays whole."""
    if not isinstance(item, str) or "=" not in item or os.path.exists(os.path.expanduser(item)):  # noqa: PTH110, PTH111
        return None, item
    name, _, source = item.partition("=")
    return name, source


def instruction_set() -> str:
    """The fastest that this processor runs, unless LONGSTRIDE_ISA names another."""
    supported = _native.instruction_sets()
    name = os.environ.get("LONGSTRIDE_ISA", "").strip().lower() or supported[0]
    if name not in supported:
        raise OptionError(f"LONGSTRIDE_ISA is '{name}', but this processor runs only {', '.join(supported)}.")
    return name

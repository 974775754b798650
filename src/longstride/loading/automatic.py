"""`--draft auto`: finds the drafter that suits a model, and uses it if it is at hand and has room."""

import math
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from longstride.errors import ModelError, OptionError
from longstride.graph import Graph
from longstride.loading import budget, pairing
from longstride.loading.heads import find_head
from longstride.loading.options import EngineOptions
from longstride.loading.recording import Recording, Target, open_draft, record_drafter

_NO_ROOM = "It does not fit in memory beside the model's context. A shorter --context may leave room."

_Source = Path | str  # a trained head's folder, or a Hugging Face id


@dataclass(frozen=True)
class Chooser:
    """Chooses for one model. A drafter's fault is never an error: one line says why it is not used."""

    target: Target
    plain: Recording  # with no drafter but the checkpoint's own head
    options: EngineOptions
    progress: bool

    def choose(self, available: int) -> Recording:
        """Returns the recording with the first drafter that can be used, or else the plain one."""
        if not (candidates := list(self._candidates())):
            return self.plain
        alone, positions = self.plain.footprint(self.options), self.plain.target.max_positions
        try:
            own = budget.fit(self.options, **asdict(alone), max_positions=positions, available=available)
        except OptionError:  # the model itself does not fit, which packing will report
            self.download()  # the next try, with other options, will find the model cached
            return self.plain
        for source in candidates:
            try:
                if (folder := self._locate(source)) is None:
                    say(self.progress, f"For more speed, run once with --draft {source}, to download it.")
                    continue
                checkpoint = open_draft(folder, self.target, progress=False)
                recording = record_drafter(self.target, self.plain, checkpoint, self.options)
            except (ModelError, OSError) as error:
                say_skipped(self.progress, source, error)
                continue
            both = recording.footprint(self.options)
            if self.options.cache_memory is not None:
                fitted = budget.share_cache(self.options, own, both, positions, available)
            elif recording.draft is None:
                fitted = budget.add_head(own, alone, both, available)
            else:
                fitted = budget.add_draft_model(own, alone, both, available)
            if fitted is not None:
                return replace(recording, drafter=str(source), fitted=fitted)
            say_skipped(self.progress, source, _NO_ROOM)
        return self.plain

    def download(self) -> None:
        """Fetches the drafter of a model that has just been downloaded, for a later load to find."""
        if not self.target.checkpoint.downloaded:
            return
        for source in self._candidates():
            try:
                self._locate(source)
            except ModelError as error:
                say_skipped(self.progress, source, error)

    def _candidates(self) -> Iterator[_Source]:
        """Yields the drafters to try, best first. A head is much cheaper to run than a draft model."""
        wanted, named = self.options.wanted_drafters(), self.options.drafter_choices(auto=False)
        token_id = self.target.tokenizer.token_id
        if "mtp" in wanted and "model" not in named:
            if folder := find_head(self.target.weights):
                yield folder
            if self.plain.head is not None:
                return
            if name := pairing.assistant_for(token_id, self.target.architecture.hidden):
                yield name
        if "model" in wanted and (
            name := pairing.sibling_for(token_id, _parameters(self.plain.target.graph))
        ):
            yield name

    def _locate(self, source: _Source) -> Path | None:
        """Returns a drafter's folder. Only a model that was downloaded just now may download its drafter."""
        if isinstance(source, Path):
            return source
        from longstride.checkpoints import hub  # slow to import

        folder = hub.cached(source)
        if not self.target.checkpoint.downloaded:
            return folder
        if folder is None:
            say(self.progress, f"Fetching {source} too, to draft for it. --draft none leaves it out.")
        return open_draft(source, self.target, self.progress).folder


def say(progress: bool, line: str) -> None:
    if progress:
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), file=sys.stderr)


def say_skipped(progress: bool, drafter: object, reason: object) -> None:
    say(progress, f"Not drafting with {drafter}. {reason}")


def _parameters(graph: Graph) -> int:
    """Counts the parameters that one token reads: of a mixture of experts, only its share."""
    return sum(math.prod(w.shape) for w in {w for op in graph.ops for w in op.weights(for_one_row=True)})

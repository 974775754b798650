"""The one loop: plan, forward, walk, commit. Plain decoding is the empty tree."""

from collections.abc import Callable, Hashable

from longstride.cache import PAGE_SLOTS, PagePool
from longstride.cache.disk import DiskCache
from longstride.engine.scheduler import Limits, Scheduler
from longstride.engine.sequence import Sequence
from longstride.engine.work import Work
from longstride.errors import GenerationError
from longstride.graph import Program, Span
from longstride.sampling.grammar import MaskFiller
from longstride.speculation.speculator import Speculator

_IDLE_SECONDS = 0.005  # the longest that a new request goes unnoticed


class Engine:
    """Advances sequences a step at a time. It is not thread-safe: one thread calls it."""

    def __init__(
        self,
        program: Program,
        pool: PagePool,
        speculator: Speculator | None,
        limits: Limits,
        disk: DiskCache | None = None,
    ) -> None:
        self.program = program
        self.pool = pool
        self.disk = disk
        self.scheduler = Scheduler(self.pool, limits)
        self.speculator = speculator
        self._masks = MaskFiller(
            program.vocabulary, limits.sequences + limits.express_places, program.runtime.threads
        )

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence, call: Hashable = None) -> None:
        """Queues a sequence. Those of one `call`, or else of one request, share a turn in the queue."""
        self.scheduler.add(sequence, call or id(sequence.request))

    def remove(self, sequence: Sequence) -> None:
        """Frees whatever a sequence holds. It hears nothing more."""
        sequence.ended = True
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.release(sequence)

    def close(self) -> None:
        """Finishes writing to the disk cache, once every sequence has been removed."""
        if self.disk:
            self.disk.close()

    def step(self) -> None:
        batch = self._plan()
        if not batch:  # all that runs is being read from disk, or waits for a picture
            for first in self.scheduler.running[:1]:
                if awaited := first.table.restore or first.pictures:
                    awaited.wait(_IDLE_SECONDS)
            return
        spans, row = [], 0
        for work in batch:
            spans.append(work.span(self.pool, self.program.picture_rows[row:]))
            row += len(spans[-1].tokens)
        if not self.program.run(spans):
            return
        if self.speculator:
            self.speculator.time_pass(batch, attention_seconds=self.program.seconds[1])
        self._walk(batch)
        if self.speculator:
            self.speculator.learn(batch, self.program.logits)
        for work, span in zip(batch, spans, strict=True):
            self._commit(work, span)

    def _plan(self) -> list[Work]:
        batch = [Work(sequence, count) for sequence, count in self.scheduler.schedule()]
        for sequence in [one for one in self.scheduler.running if one.pictures]:
            if error := sequence.pictures and sequence.pictures.error:  # so it has no rows in the batch
                sequence.fail(error)
                self.remove(sequence)
        if self.speculator:
            self.speculator.draft(batch, self.program.max_rows, self.pool)
            for work in batch:
                if work.nodes:  # guesses take what room there is, and never preempt
                    room = self.pool.grow(work.sequence.table, work.end + len(work.nodes))
                    del work.nodes[room - work.end :]
        return batch

    def _walk(self, batch: list[Work]) -> None:
        walking, row = [], 0
        for work in batch:
            if _guarded(work, work.read_prompt, row):
                walking.append(work)
            row += work.wanted + len(work.nodes)
        while walking:  # a level of every tree at a time, so that its masks are filled together
            self._masks.fill([work.sequence.constraint for work in walking])
            walking = [work for row, work in enumerate(walking) if _guarded(work, self._advance, work, row)]

    def _advance(self, work: Work, row: int) -> bool:
        return work.advance(self._masks.take(work.sequence.constraint, row))

    def _commit(self, work: Work, span: Span) -> None:
        sequence, table = work.sequence, work.sequence.table
        if work.path:
            self.program.keep_path(span, work.path)
        sequence.cursor, sequence.walked = work.end + len(work.path), work.walks
        if work.tree is not None:
            self.pool.shrink(table, len(sequence.tokens))
        # Sharing may swap a full page for a prompt's, which lacks the hidden state that a head reads next.
        shared = sequence.cursor - (work.walks and sequence.cursor % PAGE_SLOTS == 0)
        if shared // PAGE_SLOTS > table.full or not work.decoding:
            self.pool.share(table, sequence.content, shared)
        if work.walks:
            if sequence.pictures:
                sequence.pictures.release()
            sequence.report()
        else:
            sequence.report_progress()
        if sequence.ended:
            self.remove(sequence)


def _guarded(work: Work, action: Callable[..., bool], *arguments: object) -> bool:
    """Runs part of a sequence's walk. Whatever goes wrong there fails that sequence alone."""
    try:
        return action(*arguments)
    except Exception as error:
        work.sequence.fail(GenerationError.wrapping(error))
        return False

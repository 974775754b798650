"""The output file, which is also all that a job needs to resume.

A record is appended as soon as it is ready, so a slow request holds nothing up and a kill loses only the
answers in progress. A retry's record is appended too, and overrules the earlier one. When all are there, a
copy in the input's order takes the file's place.
"""

import codecs
import fcntl
import io
import json
import os
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from longstride.batch import records
from longstride.batch.identity import Identity, differences, token_limit
from longstride.errors import LongstrideError, OptionError
from longstride.identity import ARITHMETIC
from longstride.protocols.fields import Json

_SLOT = struct.Struct("QQ")  # where a request's record starts, and its length


@dataclass
class Tally:
    done: int = 0  # the failed among them
    failed: int = 0
    cut_short: int = 0
    other_arithmetic: int = 0  # records of a release whose seeded answers differ from this one's


class Output:
    """The output file, locked while it is open. Nothing in it changes before `repair`."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.tally = Tally()
        self.job: Identity | None = None  # that of the records found, with the highest of their token limits
        self.inputs: set[tuple[int, str]] = set()  # the size and digest of each of their inputs
        self.text_digests: set[str] = set()  # the same for records of format 1
        self._path = Path(os.path.realpath(path))
        self._end = 0  # of the last whole record
        self._in_order = True
        self._files = ExitStack()
        if self.name == "-" or (path.exists() and not path.is_file()):
            raise OptionError(f"The output must be a file, from which the job can resume, not {path}.")

    def __enter__(self) -> Self:
        with ExitStack() as self._files, self.explained():
            self._file = self._lock()
            self._slots = self.scratch().fileno()  # on disk, so that memory is flat
            self._files = self._files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # a scratch file's last flush, on a full disk
            self._files.close()

    def scratch(self) -> io.BufferedRandom:
        """Opens a nameless file beside the output, since the usual folder for them is often in memory."""
        return self._files.enter_context(tempfile.TemporaryFile(dir=self._path.parent))

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = " Its records are safe, and the same command resumes." if self.tally.done else ""
            raise LongstrideError(f"Cannot write {self.name}: {error.strerror}.{advice}") from error

    def read(self, retry: bool = False) -> None:
        """Finds what earlier runs have done. With `retry`, what failed or was cut short is not done."""
        self.tally, self.job, self.inputs, self.text_digests = Tally(), None, set(), set()
        self._end, self._in_order = 0, True
        with self.explained(), self._reader() as file:
            os.ftruncate(self._slots, 0)
            if not _opens_like_a_record(file.read(1024)):
                raise OptionError(
                    f"{self.name} exists, and longstride batch did not write it. Choose another output."
                )
            file.seek(0)
            for number, line in enumerate(file, 1):
                record = _parse(line)
                if record is not None:
                    self._check(record, number)
                    if retry and records.needs_retry(record):
                        self._in_order = False
                    else:
                        self._note(record, len(line))
                elif not line.endswith(b"\n") and _opens_like_a_record(line):
                    break  # torn
                elif line.strip():
                    raise self._damaged(number, "is not a whole record")
                self._end += len(line)

    def repair(self) -> None:
        """Drops a torn last line, or ends a whole one."""
        with self.explained():
            if os.fstat(self._file).st_size > self._end:
                os.ftruncate(self._file, self._end)
            if self._end and os.pread(self._file, 1, self._end - 1) != b"\n":
                self._end += os.write(self._file, b"\n")

    def __contains__(self, index: int) -> bool:
        return self._slot(index)[1] > 0

    def record(self, index: int) -> Json | None:
        return _parse(line) if (line := self._line(index)) else None

    def all_records(self) -> Iterator[Json]:
        """Yields the records of a finished job, in the input's order."""
        return (json.loads(self._line(index)) for index in range(self.tally.done))

    def append(self, record: Json) -> None:
        data = records.encode(record)
        with self.explained():
            try:
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(self._file, rest) :]
                self._note(record, len(data))
            except OSError:
                os.ftruncate(self._file, self._end)
                raise
        self._end += len(data)

    def sync(self) -> None:
        with self.explained():
            os.fsync(self._file)

    def finish(self) -> None:
        """Puts the records in the input's order. The file is whole at every moment."""
        self.sync()
        if not self._in_order:  # `record` goes on reading the old file
            lines = (self._line(index).removeprefix(codecs.BOM_UTF8) for index in range(self.tally.done))
            self._replace(line.removesuffix(b"\n") + b"\n" for line in lines)

    def rewrite(self, new: Iterable[Json]) -> None:
        """Puts other records in the place of the file's, all at once or not at all."""
        self._file = self._replace(map(records.encode, new))
        self.read()

    def check_place(self) -> None:
        """Raises if the file has been deleted or replaced, since records that go to it would be lost."""
        if not _is_at(self._file, self._path):
            raise LongstrideError(f"{self.name} was moved, deleted or replaced while the job was running.")

    def _lock(self) -> int:
        existed = self._path.exists()
        file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._files.callback(os.close, file)
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(file, self._path):  # or its last holder has just replaced it
                if not existed:
                    self._files.callback(self._remove_if_empty, file)
                return file
        raise LongstrideError(f"Another job is writing {self.name}. Wait for it, or choose another output.")

    def _remove_if_empty(self, file: int) -> None:
        if not os.fstat(file).st_size and _is_at(file, self._path):
            self._path.unlink()

    def _reader(self) -> IO[bytes]:
        os.lseek(self._file, 0, os.SEEK_SET)
        return open(self._file, "rb", closefd=False)

    def _replace(self, lines: Iterable[bytes]) -> int:
        """Renames a new file over the output, and returns it, open and locked."""
        draft = self._path.with_name(f".{self._path.name[:50]}.{os.fstat(self._file).st_ino}.sorting")
        with self.explained():
            try:
                file = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
                self._files.callback(os.close, file)
                fcntl.flock(file, fcntl.LOCK_EX)
                shutil.copymode(self._path, draft)
                with open(file, "ab", closefd=False) as writer:
                    writer.writelines(lines)
                os.fsync(file)
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
        return file

    def _check(self, record: Json, number: int) -> None:
        version, index, job = record[records.VERSION_KEY], record.get("index"), record.get("job")
        if version not in (1, records.VERSION):
            raise OptionError(f"{self.name} was written by a later Longstride. Upgrade to resume it.")
        if not (type(index) is int and 0 <= index < 1 << 36 and isinstance(job, dict)):
            raise self._damaged(number, "is not a whole record")
        if version == 1:
            self.text_digests.add(str(job.get("input")))
        elif type(job.get("requests")) is int:
            self.inputs.add((job["requests"], str(job.get("input"))))
        else:
            raise self._damaged(number, "is not a whole record")
        if job != self.job:
            lower, self.job = sorted((self.job or job, job), key=token_limit)
            if differences(lower, self.job, retry=True):
                raise self._damaged(number, "is from another job")
        if earlier := self.record(index):
            if not records.needs_retry(earlier) or earlier.get("id") == record.get("id"):
                raise self._damaged(number, "repeats an earlier record")
            self._count(earlier, -1)
            self._in_order = False

    def _damaged(self, number: int, fault: str) -> OptionError:
        return OptionError(f"Line {number} of {self.name} {fault}. Delete that line, and the job can resume.")

    def _note(self, record: Json, length: int) -> None:
        """Takes note of the record that starts at the end of those before it."""
        os.pwrite(self._slots, _SLOT.pack(self._end, length), record["index"] * _SLOT.size)
        self._in_order &= record["index"] == self.tally.done
        self._count(record, 1)

    def _count(self, record: Json, step: int) -> None:
        self.tally.done += step
        self.tally.failed += step * (record.get("error") is not None)
        self.tally.cut_short += step * records.is_cut_short(record)
        self.tally.other_arithmetic += step * (record.get("arithmetic", 1) != ARITHMETIC)

    @property
    def was_format_1(self) -> bool:
        """Whether the job was begun in format 1, so that its input is read as it was then."""
        return bool(self.text_digests) or (self.job or {}).get("begun_in") == 1

    @property
    def last_index(self) -> int:
        return os.fstat(self._slots).st_size // _SLOT.size - 1

    def _slot(self, index: int) -> tuple[int, int]:
        return _SLOT.unpack(os.pread(self._slots, _SLOT.size, index * _SLOT.size).ljust(_SLOT.size, b"\0"))

    def _line(self, index: int) -> bytes:
        start, length = self._slot(index)
        return os.pread(self._file, length, start)


def _is_at(file: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file), path.stat())
    except FileNotFoundError:
        return False


def _opens_like_a_record(data: bytes) -> bool:
    """Whether `data` could be the start of a record. After a power cut, it may end in zeros."""
    start = data.removeprefix(codecs.BOM_UTF8).lstrip().rstrip(b"\0")
    return records.OPENING.startswith(start[: len(records.OPENING)])


def _parse(line: bytes) -> Json | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and records.VERSION_KEY in record else None

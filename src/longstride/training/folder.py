"""A head's folder. A run keeps all its work in a folder inside, and config.json appears last."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from longstride.checkpoints import Config, layout
from longstride.errors import LongstrideError, OptionError
from longstride.models import trained_head
from longstride.training.files import write_atomically

_RUN = "run.json"
_RUN_FORMAT = 1


class HeadFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / trained_head.UNFINISHED
        self._run: dict[str, object] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            handle = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise OptionError(f"Cannot keep a head in {self.path}: {cause}.") from error
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LongstrideError(
                    f"Another run is training a head in {self.path}. Wait for it, or choose another folder."
                ) from None
            yield
        finally:
            os.close(handle)

    def finished_head(self) -> Config | None:
        """Returns the config of a finished head, if any. Refuses a folder that holds neither head nor run."""
        if (self.path / layout.CONFIG).exists():
            config = Config.read(self.path / layout.CONFIG)
            if config.get("model_type") == trained_head.MODEL_TYPE:
                if (self.work / _RUN).exists():  # a kill came between the last two steps
                    self._clear()
                return config
        elif (self.work / _RUN).exists():
            return None
        if any(not path.name.startswith(".") and not path.is_dir() for path in self.path.rglob("*")):
            raise OptionError(f"{self.path} holds other files. Choose a new or empty folder for the head.")
        return None

    def resume(self, identity: Mapping[str, str]) -> float:
        """Resumes the run and returns its seconds so far. `identity` digests all that decides the samples."""
        self._run = {"format": _RUN_FORMAT, **identity}
        if not (self.work / _RUN).exists():
            return 0.0
        before = Config.read(self.work / _RUN)
        advice = f"Choose another folder, or delete {self.work} to start again."
        if before.integer("format") != _RUN_FORMAT:
            raise LongstrideError(f"The run in {self.path} was begun by a later release. {advice}")
        for name, digest in identity.items():
            if before.get(name) != digest:
                raise OptionError(f"The run in {self.path} was begun with other {name}. {advice}")
        return before.number("seconds", minimum=0)

    def record(self, seconds: float) -> None:
        write_atomically(self.work / _RUN, json.dumps(self._run | {"seconds": seconds}).encode())

    def publish(self, weights: bytes, config: Mapping[str, object]) -> None:
        write_atomically(self.path / layout.WEIGHTS, weights, staging=self.work)
        write_atomically(self.path / layout.CONFIG, json.dumps(config, indent=2).encode(), staging=self.work)
        self._clear()

    def _clear(self) -> None:
        """Deletes the run's work. Its record goes last: it tells a later call the rest is not the user's."""
        for path in self.work.iterdir():
            if path.name != _RUN and not path.is_dir():
                path.unlink()
        shutil.rmtree(self.work)

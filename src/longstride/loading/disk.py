"""Opens the disk cache for a model, and works out the identities under which its entries are found."""

import errno
import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from longstride import _native
from longstride.cache.disk import DiskCache
from longstride.cache.disk_folder import Folder
from longstride.checkpoints import Checkpoint
from longstride.errors import OptionError
from longstride.identity import Numerics, model_digest, model_files
from longstride.loading.options import EngineOptions
from longstride.loading.recording import Pass, Recording

_log = logging.getLogger("longstride")


@dataclass(frozen=True)
class DiskIdentity:
    """What a loaded model's entries are stored under, and the files that this was worked out from."""

    target: bytes  # with its head, whose layers are in its pages
    draft: bytes
    files: dict[Path, int]  # each with the time when it was opened, in nanoseconds

    def is_intact(self) -> bool:
        """Whether the files are those that were opened. A change time cannot be set back, as others can."""
        try:
            return all(
                max(f.stat().st_ctime_ns, f.lstat().st_ctime_ns) <= opened for f, opened in self.files.items()
            )
        except OSError:
            return False


def identify(recording: Recording, options: EngineOptions) -> DiskIdentity:
    """Reads every byte of the model's files, since a sample of them would miss a small change."""
    from importlib.metadata import version  # slow to import

    passes = [part for part in (recording.target, recording.head, recording.draft) if part]
    checkpoints = list(dict.fromkeys(part.graph.weights.checkpoint for part in passes))
    projector = recording.vision.projector
    checkpoints += [projector] if projector else []
    with ThreadPoolExecutor() as threads:
        digests = dict(zip(checkpoints, threads.map(model_digest, checkpoints), strict=True))
    # Two builds of one version may differ in how they lay out a page.
    build = version("longstride"), hashlib.sha256(Path(_native.__file__).read_bytes()).hexdigest()

    def identity(*parts: Pass | None, beside: Checkpoint | None = None) -> bytes:
        formats = options.weights, options.kv_format().name
        sources = [*(part.graph.weights.checkpoint for part in parts if part), beside]
        numerics = [Numerics(digests[source], *formats) for source in sources if source]
        return hashlib.sha256(repr((build, numerics)).encode()).digest()

    files = {path: checkpoint.opened for checkpoint in checkpoints for path in model_files(checkpoint)}
    return DiskIdentity(
        identity(recording.target, recording.head, beside=projector), identity(recording.draft), files
    )


def open_folder(options: EngineOptions) -> Folder | None:
    """Returns None if no disk cache was asked for, or if the disk is too full even for a folder."""
    if options.disk_cache is None:
        return None
    try:
        return Folder(Path(os.path.expanduser(options.disk_cache)), options.disk_cache_bytes())  # noqa: PTH111
    except OSError as error:
        message = f"Cannot use {options.disk_cache} for the disk cache: {error.strerror}."
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise OptionError(message) from error
        _log.warning(message)
        return None


def open_disk_cache(options: EngineOptions, identity: DiskIdentity | None) -> DiskCache | None:
    if identity is None or (folder := open_folder(options)) is None:
        return None
    if not identity.is_intact():
        _log.warning("The model's files changed while it loaded, so the disk cache is off for this run.")
        return None
    return DiskCache(folder, identity.is_intact)

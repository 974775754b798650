"""Has huggingface_hub download the files of a model that inference needs, and no others."""

import errno
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from huggingface_hub import constants, errors, get_session, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.hf_api import HfApi
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from longstride.checkpoints import layout
from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model import naming
from longstride.checkpoints.gguf_model.checkpoint import require_runnable
from longstride.checkpoints.gguf_model.header import ARCHITECTURE, peek_metadata
from longstride.checkpoints.hub_cache import cached_folder, cached_gguf, repository_folder
from longstride.checkpoints.quantized import QUANTIZER_CONFIGS
from longstride.errors import ModelError
from longstride.machine import format_size

_LISTING_TIMEOUT_SECONDS = 30
_PEEK_BYTES = 1 << 16
_DISK_FIX = "Free some space, or set HF_HOME to a folder on a larger disk."


def fetch(repo_id: str, quant: str | None, *, progress: bool, check_folder: Callable[[Path], object]) -> Path:
    """Returns the model's folder or, for GGUF, its first file, and downloads what the cache lacks.

    `check_folder` is called once for a folder, and may refuse it when only its configs have been fetched.
    """
    constants.HF_HUB_DISABLE_TELEMETRY = True
    with _explained(repo_id):
        path = cached_gguf(repo_id, quant) if quant else cached_folder(repo_id)
        usable = None if path or quant else cached_folder(repo_id, exactly=False)
    if path is None:
        try:
            # A snapshot that has its weights is completed at its own commit, never replaced by a newer one.
            snapshot = _Snapshot(repo_id, usable.name if usable else None, progress)
        except ModelError:
            with suppress(OSError, errors.HFValidationError):
                path = usable or cached_gguf(repo_id, quant, exactly=False)
            if path is None:
                raise
        else:
            if quant is not None or layout.is_gguf_only(snapshot.sizes):
                return snapshot.complete_gguf(quant)
            return snapshot.complete_folder(check_folder)
    if path.is_dir():
        check_folder(path)
    return path


class _Snapshot:
    """Downloads from one commit of a repository: the one given, or else the main branch's latest."""

    def __init__(self, repo_id: str, commit: str | None, progress: bool) -> None:
        self._repo_id, self._progress, self._is_latest = repo_id, progress, commit is None
        with _explained(repo_id):
            info = HfApi().model_info(
                repo_id, revision=commit, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS
            )
            if info.sha is None or not info.sha.isalnum():
                raise ValueError("the listing names no commit")
        self._commit = info.sha
        self._folder = repository_folder(repo_id) / "snapshots" / info.sha
        # Some mirrors give no sizes.
        self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}

    def complete_folder(self, check_folder: Callable[[Path], object]) -> Path:
        layout.require_checkpoint_files(self._repo_id, self.sizes)
        for file in (layout.CONFIG, *QUANTIZER_CONFIGS):
            if file in self.sizes:
                self._fetch(file)
        check_folder(self._folder)

        # This caches the listing, by which a gap is noticed later. It is not given the weights, because
        # Ctrl-C would have to wait for its threads to finish them.
        with _explained(self._repo_id), disable_progress_bars():
            snapshot_download(self._repo_id, revision=self._commit, allow_patterns=layout.CONFIG)

        if layout.WEIGHTS_INDEX in self.sizes:
            self._fetch(layout.WEIGHTS_INDEX)
        weights = layout.weight_files(self._folder, self.sizes)
        for shard in weights:
            if shard not in self.sizes:
                raise ModelError(
                    f"{self._repo_id} lacks {shard}, which its index names. Use a complete copy."
                )
        self._fetch_all(layout.small_files(self.sizes), weights)
        return self._folder

    def complete_gguf(self, quant: str | None) -> Path:
        files = naming.choose(self._repo_id, self.sizes, quant)
        first = self._folder / files[0]
        if not first.exists() and ARCHITECTURE in (start := peek_metadata(self._first_bytes(files[0]))):
            require_runnable(self._repo_id, Config(start, self._repo_id))
        self._fetch_all([], files)
        return first

    def _first_bytes(self, file: str) -> bytes:
        """Returns the start of a file, or nothing on a fault, which the download will meet and explain."""
        headers = build_hf_headers() | {"Range": f"bytes=0-{_PEEK_BYTES - 1}"}
        with suppress(Exception):
            url = hf_hub_url(self._repo_id, file, revision=self._commit)
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_LISTING_TIMEOUT_SECONDS
            ) as response:
                return bytes(next(response.iter_bytes(_PEEK_BYTES)))  # a mirror may ignore the range
        return b""

    def _fetch_all(self, small: list[str], weights: list[str]) -> None:
        remaining = [f for f in (*small, *weights) if not (self._folder / f).exists()]
        size = sum(self.sizes[file] for file in remaining)
        with _explained(self._repo_id):
            free = shutil.disk_usage(next(filter(Path.exists, self._folder.parents))).free
        if size > free:
            raise ModelError(
                f"{self._repo_id} needs {format_size(size)} of disk, but {constants.HF_HUB_CACHE} "
                f"has {format_size(free)} free. {_DISK_FIX}"
            )
        if self._progress and remaining:
            print(
                f"Downloading {self._repo_id}" + (f" ({format_size(size)})" if size else ""), file=sys.stderr
            )
        for file in remaining:
            self._fetch(file, show_bar=self._progress and file in weights)
        if self._is_latest:  # the cache's main branch moves here only now that the model is whole
            with _explained(self._repo_id):
                HfApi().resolve_revision(self._repo_id)

    def _fetch(self, file: str, *, show_bar: bool = False) -> None:
        with _explained(self._repo_id), nullcontext() if show_bar else disable_progress_bars():
            hf_hub_download(self._repo_id, file, revision=self._commit)


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    """Turns a failure of the Hub, the network or the disk into a ModelError that says what to do."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the client's transports share no base class, and vary by version
        raise ModelError(_explain(error, repo_id)) from error


def _explain(error: BaseException, repo_id: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError | errors.RevisionResolutionError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo_id} is gated. Ask for access at {constants.ENDPOINT}/{repo_id}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repo_id} is neither a folder here nor a model on the Hugging Face Hub. "
            "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        fix = "Try again later." if status == 429 or status >= 500 else "Check the id and your HF_TOKEN."
        return f"{constants.ENDPOINT} answered HTTP {status} for {repo_id}. {fix}"
    # The Xet transport reports a full disk in its text alone.
    code = error.errno if isinstance(error, OSError) else None
    if code in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(error):
        return f"The disk filled up while {repo_id} was downloading to {constants.HF_HUB_CACHE}. {_DISK_FIX}"
    if code in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
        return (
            f"Cannot write {repo_id} to {constants.HF_HUB_CACHE} ({error}). Set HF_HOME to a writable folder."
        )

    state = (
        "is only partly downloaded"
        if repository_folder(repo_id).exists()
        else "is neither a folder nor cached"
    )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo_id} {state}, and offline mode is on. Unset HF_HUB_OFFLINE to download it."
    reason = str(error).partition("\n")[0] or type(error).__name__
    return (
        f"{repo_id} {state}, and fetching it from {constants.ENDPOINT} failed ({reason}). "
        "Check the network connection and try again."
    )

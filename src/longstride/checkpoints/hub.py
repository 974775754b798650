"""Downloads the files of a model that inference needs, and no others."""

import errno
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from longstride.checkpoints import layout
from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model import naming
from longstride.checkpoints.gguf_model.checkpoint import require_runnable
from longstride.checkpoints.gguf_model.header import ARCHITECTURE, peek_metadata
from longstride.checkpoints.hub_cache import TOKENIZER_FILES, CachedRepository
from longstride.checkpoints.quantized import QUANTIZER_CONFIGS
from longstride.errors import ModelError
from longstride.machine import format_size

# The files by which a snapshot is judged complete come last, so that an interruption is noticed.
_SMALL_FILES = (
    layout.GENERATION_CONFIG,
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TOKENIZER_FILES,
)
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[\w.-]+\.jinja")
_LISTING_TIMEOUT_SECONDS = 30
_PEEK_BYTES = 1 << 16
_DISK_FIX = "Free some space, or set HF_HOME to a folder on a larger disk."


def download(
    repo_id: str, quant: str | None, *, progress: bool, check_folder: Callable[[Path], object]
) -> Path:
    """Completes the model's snapshot, and returns its folder or, for GGUF, its first file.

    `check_folder` may refuse a folder when only its configs have been fetched.
    """
    constants.HF_HUB_DISABLE_TELEMETRY = True
    repository = CachedRepository(repo_id)
    try:
        snapshot = _Snapshot(repo_id, repository, progress)
    except ModelError:
        if cached := repository.gguf_file(quant, exactly=False):
            return cached
        raise
    if quant is not None or layout.is_gguf_only(snapshot.sizes):
        return snapshot.complete_gguf(quant)
    return snapshot.complete_folder(check_folder)


class _Snapshot:
    """The main branch as the Hub lists it now."""

    def __init__(self, repo_id: str, repository: CachedRepository, progress: bool) -> None:
        self._repo_id = repo_id
        self._repository = repository
        self._progress = progress
        self._explained = partial(_explained_failures, repo_id, repository)
        with self._explained():
            self._commit, self.sizes = _list_files(repo_id)
        self._folder = repository.snapshot(self._commit)

    def complete_folder(self, check_folder: Callable[[Path], object]) -> Path:
        layout.require_checkpoint_files(self._repo_id, self.sizes)
        for file in (layout.CONFIG, *QUANTIZER_CONFIGS):
            if file in self.sizes:
                self._fetch(file)
        check_folder(self._folder)

        if layout.WEIGHTS_INDEX in self.sizes:
            self._fetch(layout.WEIGHTS_INDEX)
        weights = layout.weight_files(self._folder, self.sizes)
        for shard in weights:
            if shard not in self.sizes:
                raise ModelError(
                    f"{self._repo_id} lacks {shard}, which its index names. Use a complete copy."
                )
        self._fetch_all([*filter(_NAMED_TEMPLATE.fullmatch, self.sizes), *_SMALL_FILES], weights)

        with self._explained():
            for file in TOKENIZER_FILES:
                if file not in self.sizes:
                    self._repository.record_absent(self._commit, file)
            self._repository.record_main(self._commit)
        return self._folder

    def complete_gguf(self, quant: str | None) -> Path:
        files = naming.choose(self._repo_id, self.sizes, quant)
        first = self._folder / files[0]
        if not first.exists() and ARCHITECTURE in (start := peek_metadata(self._first_bytes(files[0]))):
            require_runnable(self._repo_id, Config(start, self._repo_id))
        self._fetch_all([], files)
        with self._explained():
            self._repository.record_main(self._commit)
        return first

    def _first_bytes(self, file: str) -> bytes:
        """Nothing, if the request fails: the download will meet the same fault, and explain it."""
        headers = build_hf_headers() | {"Range": f"bytes=0-{_PEEK_BYTES - 1}"}
        with suppress(Exception):
            url = hf_hub_url(self._repo_id, file, revision=self._commit)
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_LISTING_TIMEOUT_SECONDS
            ) as response:
                return bytes(next(response.iter_bytes(_PEEK_BYTES)))  # a mirror may ignore the range
        return b""

    def _fetch_all(self, small: list[str], weights: list[str]) -> None:
        remaining = [f for f in (*small, *weights) if f in self.sizes and not (self._folder / f).exists()]
        size = sum(self.sizes[file] for file in remaining)
        with self._explained():
            free = shutil.disk_usage(next(filter(Path.exists, self._folder.parents))).free
        if size > free:
            raise ModelError(
                f"{self._repo_id} needs {format_size(size)} of disk, but {self._repository.cache} "
                f"has {format_size(free)} free. {_DISK_FIX}"
            )
        if self._progress and remaining:
            print(
                f"Downloading {self._repo_id}" + (f" ({format_size(size)})" if size else ""), file=sys.stderr
            )
        for file in remaining:
            self._fetch(file, show_bar=self._progress and file in weights)

    def _fetch(self, file: str, *, show_bar: bool = False) -> None:
        with self._explained(), _progress_bars(show_bar):
            hf_hub_download(self._repo_id, file, revision=self._commit, cache_dir=self._repository.cache)


def _list_files(repo_id: str) -> tuple[str, dict[str, int]]:
    """The main branch's commit, and the size of each file in it: 0 from a mirror that gives none."""
    info = HfApi().model_info(repo_id, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)
    if info.sha is None or not info.sha.isalnum():
        raise ValueError("the listing names no commit")
    return info.sha, {file.rfilename: file.size or 0 for file in info.siblings or []}


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    if shown or are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


@contextmanager
def _explained_failures(repo_id: str, repository: CachedRepository) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's transports share no base class, and vary by version
        raise ModelError(_explain(error, repo_id, repository)) from error


def _explain(error: BaseException, repo_id: str, repository: CachedRepository) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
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
        return f"The disk filled up while {repo_id} was downloading to {repository.cache}. {_DISK_FIX}"
    if code in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
        return f"Cannot write {repo_id} to {repository.cache} ({error}). Set HF_HOME to a writable folder."

    state = "is only partly downloaded" if repository.root.exists() else "is neither a folder nor cached"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo_id} {state}, and offline mode is on. Unset HF_HUB_OFFLINE to download it."
    reason = str(error).partition("\n")[0] or type(error).__name__
    return (
        f"{repo_id} {state}, and fetching it from {constants.ENDPOINT} failed ({reason}). "
        "Check the network connection and try again."
    )

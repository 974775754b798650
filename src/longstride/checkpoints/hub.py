"""Has huggingface_hub download the files of a model that inference needs, and no others."""

import errno
import glob
import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants, errors, get_session, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.hf_api import HfApi
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from longstride.checkpoints import downloads, hub_cache, layout
from longstride.checkpoints.checkpoint import read_generation_config
from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model import naming
from longstride.checkpoints.gguf_model.checkpoint import require_runnable
from longstride.checkpoints.gguf_model.header import ARCHITECTURE, peek_metadata
from longstride.checkpoints.quantized import QUANTIZER_CONFIGS
from longstride.errors import ModelError
from longstride.machine import format_size

_LISTING_TIMEOUT_SECONDS = 30
_PEEK_BYTES = 1 << 16
_DISK_FIX = "Free some space, or set HF_HOME to a folder on a larger disk."
_BUSY_STATUSES = (429, 502, 503, 504)
_RETRY_SECONDS = (1, 2, 4, 8, 16)  # where the Hub does not say how long to wait
_MAX_WAIT_SECONDS = 300  # the window of its rate limits

_log = logging.getLogger("longstride")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Checks:
    """Each may refuse a model before its weights are fetched."""

    config: Callable[[Path], object]  # of a folder, which may hold only configs. Called once, cached or not
    tokenizer: Callable[[Path | Config], object]  # of a folder, or of the metadata at a GGUF file's start


def fetch(
    repo_id: str, quant: str | None, revision: str | None, *, progress: bool, checks: Checks, pictures: bool
) -> tuple[Path, bool]:
    """Downloads what the cache lacks. With `pictures`, that includes what only they need, such as an mmproj.

    Returns the model's folder or, for GGUF, its first file; and whether any weights had to be downloaded.
    """
    constants.HF_HUB_DISABLE_TELEMETRY = True
    with _explained(repo_id):
        folder = None if quant else hub_cache.cached_weights(repo_id, revision)
        gaps = hub_cache.gaps(repo_id, folder) if folder else []
        doubts = hub_cache.doubts(repo_id, folder) if folder else []
        path = hub_cache.cached_gguf(repo_id, quant, revision) if quant else folder
        refresh = downloads.is_refreshing()
        if not (path or quant or refresh) and hub_cache.cached_adapter(repo_id, revision):
            raise layout.only_an_adapter(repo_id)
    if path is None or gaps or doubts or refresh:
        try:
            # A snapshot that has its weights is completed at its own commit, and replaced only on request.
            absent = (
                None if folder else " at ".join(filter(None, (quant, revision and f"revision {revision}")))
            )
            snapshot = _Snapshot(
                repo_id, folder.name if folder and not refresh else revision, absent, progress, checks
            )
        except ModelError as error:
            if gaps or hub_cache.TOKENIZER in doubts:
                raise
            if stages := layout.pipeline_files(doubts):
                problem = f"{repo_id} is cached without {', '.join(stages)}, so its results could be wrong."
                raise ModelError(f"{problem} {error}") from error
            with suppress(OSError, errors.HFValidationError):
                path = folder or hub_cache.cached_gguf(repo_id, quant, revision, exactly=False)
            if path is None:
                raise
            if doubts:
                _log.warning(
                    f"{repo_id} is cached without {', '.join(doubts)}, and the Hub cannot be asked for them, "
                    f"so it may lack its chat template or stop tokens. {error}"
                )
            elif refresh:
                _log.warning(f"{repo_id} is cached, but the Hub could not be asked for a newer version.")
        else:
            is_gguf = quant is not None or layout.is_gguf_only(snapshot.sizes)
            path = snapshot.complete_gguf(quant, pictures) if is_gguf else snapshot.complete_folder()
            return path, snapshot.fetched_weights or refresh
    if path.is_dir():
        checks.config(path)
    if pictures and not downloads.is_forbidden():
        _complete_for_pictures(repo_id, path, progress, checks)
    return path, False


def _complete_for_pictures(repo_id: str, model: Path, progress: bool, checks: Checks) -> None:
    """Completes a model that was first fetched to draft, or for text. If that fails it still reads text."""
    with _explained(repo_id):
        commit, files = hub_cache.gaps_for_pictures(repo_id, model)
    try:
        if files:
            _Snapshot(repo_id, commit, None, progress, checks).fetch_weights(files)
    except ModelError as error:
        _log.warning(
            f"{repo_id} is cached without {', '.join(files)}, which pictures need. {error} "
            "For text alone, give --mmproj none."
        )


def fetch_adapter(
    repo_id: str, revision: str | None, *, progress: bool, check: Callable[[Path], object]
) -> Path:
    """Downloads an adapter, unless it is cached. `check` may refuse it by the folder that has its config."""
    constants.HF_HUB_DISABLE_TELEMETRY = True
    with _explained(repo_id):
        folder = None if downloads.is_refreshing() else hub_cache.cached_adapter(repo_id, revision)
    checks = Checks(check, lambda _: None)
    return folder or _Snapshot(repo_id, revision, None, progress, checks).complete_adapter()


def cached(repo_id: str) -> Path | None:
    """Returns the main branch's folder if its weights and tokenizer are cached. It makes no request."""
    with _explained(repo_id):
        if (folder := hub_cache.cached_weights(repo_id, None)) is None:
            return None
        lacking = hub_cache.gaps(repo_id, folder) + hub_cache.doubts(repo_id, folder)
        return None if hub_cache.TOKENIZER in lacking else folder


class _Snapshot:
    """Downloads from one commit of a repository: the one that `revision`, or else main, names now."""

    def __init__(
        self, repo_id: str, revision: str | None, absent: str | None, progress: bool, checks: Checks
    ) -> None:
        self._repo_id, self._revision, self._progress, self._checks = repo_id, revision, progress, checks
        self.fetched_weights = False
        downloads.require_allowed(repo_id)
        with _explained(repo_id, revision, absent):
            info = _retried(
                lambda: HfApi().model_info(
                    repo_id, revision=revision, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS
                )
            )
            if info.sha is None or not info.sha.isalnum():
                raise ValueError("the listing names no commit")
        self._commit = info.sha
        self._folder = hub_cache.repository_folder(repo_id) / "snapshots" / info.sha
        # Some mirrors give no sizes.
        self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}

    def complete_folder(self) -> Path:
        layout.require_checkpoint_files(self._repo_id, self.sizes)
        for file in (layout.CONFIG, *QUANTIZER_CONFIGS):
            if file in self.sizes:
                self._fetch(file)
        self._checks.config(self._folder)

        self._cache_listing(layout.CONFIG)
        if layout.WEIGHTS_INDEX in self.sizes:
            self._fetch(layout.WEIGHTS_INDEX)
        weights = layout.weight_files(self._folder, self.sizes)
        for shard in weights:
            if shard not in self.sizes:
                raise ModelError(
                    f"{self._repo_id} lacks {shard}, which its index names. Use a complete copy."
                )
        for file in (
            *layout.small_files(self.sizes),
            *filter(self.sizes.__contains__, layout.PROCESSOR_FILES),
        ):
            self._fetch(file)
        # With no listing, a request for a file is how the cache learns that the repository lacks it.
        for file in hub_cache.doubts(self._repo_id, self._folder):
            with suppress(ModelError):
                self._fetch(file)
        if not all((self._folder / shard).exists() for shard in weights):
            read_generation_config(self._folder)
            self._checks.tokenizer(self._folder)
        self.fetch_weights(weights)
        if layout.ADAPTER_CONFIG in self.sizes:
            _log.warning(
                f"{self._repo_id} also has an adapter, which is left out since its weights may include it. "
                f"To apply it, add --lora {self._repo_id}"
            )
        return self._folder

    def complete_adapter(self) -> Path:
        layout.require_adapter_files(self._repo_id, self.sizes)
        self._fetch(layout.ADAPTER_CONFIG)
        self._checks.config(self._folder)
        for file in layout.small_files(self.sizes):
            self._fetch(file)
        self.fetch_weights([layout.ADAPTER_WEIGHTS])
        return self._folder

    def complete_gguf(self, quant: str | None, pictures: bool) -> Path:
        files = naming.choose(self._repo_id, self.sizes, quant)
        first = self._folder / files[0]
        if not first.exists() and ARCHITECTURE in (start := peek_metadata(self._first_bytes(files[0]))):
            metadata = Config(start, self._repo_id)
            require_runnable(self._repo_id, metadata)
            self._checks.tokenizer(metadata)
        if self._revision == self._commit:
            with _explained(self._repo_id):
                hub_cache.pin(self._repo_id, self._commit)
        projectors = naming.projectors(self.sizes, files[0])[:1]
        # The model comes last, since its presence means that all is there.
        self.fetch_weights([*projectors, *files] if pictures else files)
        if projectors and not pictures:
            self._cache_listing(files[0])
        return first

    def _cache_listing(self, fetched: str) -> None:
        """Stores the repository's listing, by which a gap is noticed later."""
        # It is given a file that is here already, because Ctrl-C would have to wait for its threads.
        with _explained(self._repo_id), disable_progress_bars():
            snapshot_download(self._repo_id, revision=self._commit, allow_patterns=glob.escape(fetched))

    def _first_bytes(self, file: str) -> bytes:
        """Returns the start of a file, or nothing on a fault, which the download will meet and explain."""
        headers = build_hf_headers() | {"Range": f"bytes=0-{_PEEK_BYTES - 1}"}

        def request() -> bytes:
            url = hf_hub_url(self._repo_id, file, revision=self._commit)
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_LISTING_TIMEOUT_SECONDS
            ) as response:
                if response.is_error:
                    raise errors.HfHubHTTPError(file, response=response)
                return bytes(next(response.iter_bytes(_PEEK_BYTES)))  # a mirror may ignore the range

        with suppress(Exception):
            return _retried(request)
        return b""

    def fetch_weights(self, weights: list[str]) -> None:
        remaining = [file for file in weights if not (self._folder / file).exists()]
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
            self._fetch(file, show_bar=self._progress)
        self.fetched_weights = bool(remaining)
        # The cache's branch or tag moves here only now that the model is whole.
        with _explained(self._repo_id):
            _retried(lambda: HfApi().resolve_revision(self._repo_id, revision=self._revision))

    def _fetch(self, file: str, *, show_bar: bool = False) -> None:
        with _explained(self._repo_id), nullcontext() if show_bar else disable_progress_bars():
            hf_hub_download(self._repo_id, file, revision=self._commit)


def _retried(request: Callable[[], _T]) -> _T:
    """Waits out a rate limit or a busy server. huggingface_hub does so only for downloads."""
    for usual in _RETRY_SECONDS:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            status, headers = error.response.status_code, error.response.headers
            limit, asked = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
            seconds = int(asked) if asked.isdecimal() else usual
            if limit is not None and limit.remaining == 0:
                seconds = limit.reset_in_seconds
            if status not in _BUSY_STATUSES or seconds > _MAX_WAIT_SECONDS:
                raise
            _log.warning(f"{constants.ENDPOINT} answered HTTP {status}. Trying again in {seconds} s.")
            time.sleep(seconds)
    return request()


@contextmanager
def _explained(repo_id: str, revision: str | None = None, absent: str | None = None) -> Iterator[None]:
    """Turns a failure of the Hub, the network or the disk into a ModelError that says what to do.

    `absent` is the revision or quantisation that was asked for, if the cache has not even its weights.
    """
    try:
        yield
    except ModelError:
        raise
    except errors.RevisionNotFoundError as error:
        raise ModelError(
            f"{repo_id} has no revision {revision or 'main'!r}. Give one of its branches, tags or commits."
        ) from error
    except Exception as error:  # the client's transports share no base class, and vary by version
        raise ModelError(_explain(error, repo_id, absent)) from error


def _explain(error: BaseException, repo_id: str, absent: str | None) -> str:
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

    state = "is neither a folder nor cached"
    if hub_cache.repository_folder(repo_id).exists():
        state = f"has no whole download of {absent}" if absent else "is only partly downloaded"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo_id} {state}, and offline mode is on. Unset HF_HUB_OFFLINE to download it."
    reason = str(error).partition("\n")[0] or type(error).__name__
    return (
        f"{repo_id} {state}, and fetching it from {constants.ENDPOINT} failed ({reason}). "
        "Check the network connection and try again."
    )

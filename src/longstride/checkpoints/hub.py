"""Downloads the files of a model that inference needs, and no others."""

import errno
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from longstride.checkpoints import layout
from longstride.checkpoints.hub_cache import TOKENIZER_FILES, CachedRepository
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
_DISK_FIX = "Free some space, or set HF_HOME to a folder on a larger disk."


def download(repo_id: str, *, progress: bool, check_folder: Callable[[Path], object]) -> Path:
    """Completes the model's snapshot. `check_folder` may refuse it when only its config has been fetched."""
    constants.HF_HUB_DISABLE_TELEMETRY = True
    repository = CachedRepository(repo_id)
    with _explained_failures(repo_id, repository):
        commit, sizes = _list_files(repo_id)
    layout.require_checkpoint_files(repo_id, sizes)
    folder = repository.snapshot(commit)

    def fetch(file: str, *, show_bar: bool = False) -> None:
        with _explained_failures(repo_id, repository), _progress_bars(show_bar):
            hf_hub_download(repo_id, file, revision=commit, cache_dir=repository.cache)

    fetch(layout.CONFIG)
    check_folder(folder)

    weights = [layout.WEIGHTS]
    if layout.WEIGHTS not in sizes:
        fetch(layout.WEIGHTS_INDEX)
        weights = sorted(set(layout.read_shard_map(folder).values()))
        for shard in weights:
            if shard not in sizes:
                raise ModelError(f"{repo_id} lacks {shard}, which its index names. Use a complete copy.")

    wanted = [*filter(_NAMED_TEMPLATE.fullmatch, sizes), *_SMALL_FILES, *weights]
    remaining = [file for file in wanted if file in sizes and not (folder / file).exists()]
    size = sum(sizes[file] for file in remaining)
    free = shutil.disk_usage(folder).free
    if size > free:
        raise ModelError(
            f"{repo_id} needs {format_size(size)} of disk, but {repository.cache} "
            f"has {format_size(free)} free. {_DISK_FIX}"
        )
    if progress and remaining:
        print(f"Downloading {repo_id}" + (f" ({format_size(size)})" if size else ""), file=sys.stderr)
    for file in remaining:
        fetch(file, show_bar=progress and file in weights)

    with _explained_failures(repo_id, repository):
        for file in TOKENIZER_FILES:
            if file not in sizes:
                repository.record_absent(commit, file)
        repository.record_main(commit)
    return folder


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

"""Works out what deleting a model from the Hugging Face cache takes. huggingface_hub does the deleting."""

from dataclasses import replace

from huggingface_hub import (
    CachedRepoInfo,
    DeleteCacheStrategy,
    HFCacheInfo,
    constants,
    errors,
    scan_cache_dir,
)

from longstride.checkpoints import hub_cache
from longstride.checkpoints.gguf_model import naming
from longstride.errors import ModelError


def plan_removal(model: str) -> DeleteCacheStrategy:
    """Takes a repository's id, for all its files and revisions, or `id:QUANT`, for that GGUF model alone."""
    repo_id, has_quant, quant = model.partition(":")
    absent = ModelError(
        f"{model} is not in the Hugging Face cache, {constants.HF_HUB_CACHE}, and nothing else is ever "
        "removed. `longstride list` shows the names."
    )
    try:
        folder, cache = hub_cache.repository_folder(repo_id), scan_cache_dir(constants.HF_HUB_CACHE)
    except (errors.CacheNotFound, errors.HFValidationError):
        raise absent from None
    repo = next((repo for repo in cache.repos if repo.cache_id == f"model/{repo_id}"), None)
    if repo is None and folder.is_dir():
        raise ModelError(f"huggingface_hub cannot read {folder}, which is damaged. Delete that folder.")
    if repo is None:
        raise absent
    if has_quant:
        return _one_gguf(cache, repo, quant)
    # A fork has its origin's commits, so they are looked for in this repository alone.
    commits = (revision.commit_hash for revision in repo.revisions)
    removal = replace(cache, repos=frozenset([repo])).delete_revisions(*commits)
    return replace(removal, repos=frozenset([repo.repo_path]))  # even if a download left it with no revision


def _one_gguf(cache: HFCacheInfo, repo: CachedRepoInfo, quant: str) -> DeleteCacheStrategy:
    names = {
        file: file.file_path.relative_to(revision.snapshot_path).as_posix()
        for revision in repo.revisions
        for file in revision.files
    }
    # Only an exact name will do. A near one that is good enough to run may be another model than was meant.
    matches = naming.named(set(names.values()), quant)
    if len(matches) != 1:
        cached = ", ".join(naming.choices(set(names.values()))) or "none"
        raise ModelError(f"'{quant}' does not name one cached GGUF model of {repo.repo_id}. It has {cached}.")
    return cache.delete_files(*(file for file, name in names.items() if name in naming.shards(matches[0])))

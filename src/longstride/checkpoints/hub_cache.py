"""A repository's place in the Hugging Face cache, read without the network or the slow HTTP client."""

import uuid
from pathlib import Path

from huggingface_hub import constants

from longstride.checkpoints.layout import CONFIG, WEIGHTS, WEIGHTS_INDEX, read_shard_map

# Other tools share the cache, and may have fetched the weights without these.
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


class CachedRepository:
    def __init__(self, repo_id: str) -> None:
        self.cache = Path(constants.HF_HUB_CACHE).expanduser().absolute()
        self.root = self.cache / f"models--{repo_id.replace('/', '--')}"
        self._main_ref = self.root / "refs" / "main"

    def snapshot(self, commit: str) -> Path:
        return self.root / "snapshots" / commit

    def complete_snapshot(self) -> Path | None:
        """The folder of the main branch, unless something is left to download.

        A file appears in a snapshot only once it is whole, so it is enough that it exists.
        """
        try:
            commit = self._main_ref.read_text().strip()
        except OSError:
            return None
        folder = self.snapshot(commit)
        needed = [CONFIG, *(file for file in TOKENIZER_FILES if not self._absence(commit, file).exists())]
        if not (folder / WEIGHTS).is_file():
            if not (folder / WEIGHTS_INDEX).is_file():
                return None
            needed += set(read_shard_map(folder).values())
        return folder if all((folder / file).is_file() for file in needed) else None

    def record_absent(self, commit: str, file: str) -> None:
        """Notes that the repository has no such file, so that it is never looked for again."""
        marker = self._absence(commit, file)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()

    def record_main(self, commit: str) -> None:
        self._main_ref.parent.mkdir(exist_ok=True)
        draft = self.root / f"main.{uuid.uuid4().hex}"
        draft.write_text(commit)
        draft.replace(self._main_ref)  # atomic, as another process may be reading it

    def _absence(self, commit: str, file: str) -> Path:
        return self.root / ".no_exist" / commit / file

"""Where an edited corpus is written, and what makes that safe to stop and resume.

The output mirrors the input's layout. A manifest beside it records the edit, so that a different
edit is never mixed in. Each finished shard gets a receipt that holds its counts, so that a job
which was killed goes on with the rest. The input is never written to.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import filelock

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.identity import Identity
from cuelab.corpus.shards import MANIFEST, Shard, format_of
from cuelab.io.files import PathLike, open_bytes
from cuelab.io.json_files import parse_json
from cuelab.io.stores import Place, create_file, locate


def write_json(place: Place, value: Any) -> None:
    with create_file(place) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def read_json(place: Place) -> Any:
    with open_bytes(place) as file:
        return parse_json(file.read(), place)


@dataclass(frozen=True)
class Output:
    """The folder that takes an edited corpus, or the file that takes its only shard."""

    root: Place
    is_file: bool

    @property
    def manifest(self) -> Place:
        if self.is_file:
            return self.root.parent / f"{self.root.name}.{MANIFEST}"
        return self.root / MANIFEST

    @property
    def state(self) -> Place:
        """The hidden folder that holds the receipts, the lock and any executor's logs."""
        if self.is_file:
            return self.root.parent / f".{self.root.name}.cuelab"
        return self.root / ".cuelab"

    @property
    def logs(self) -> Place:
        return self.state / "logs"

    def copy_of(self, shard: Shard) -> Place:
        if self.is_file:
            return self.root
        return self.root / shard.name

    def receipt(self, shard: Shard) -> Place:
        """Its name holds the input's version, so a shard that has changed is edited again."""
        return self.state / f"{digest(shard.name, shard.version)}.done"

    def has(self, shard: Shard) -> bool:
        return self.receipt(shard).exists() and self.copy_of(shard).exists()

    def _holds_files(self) -> bool:
        """Whether there is anything here, apart from hidden files."""
        root = self.root
        if not root.exists():
            return False
        if root.system.isfile(root.path):
            return True
        return any("/." not in path.removeprefix(root.path) for path in root.system.find(root.path))

    def require_unused(self, settings: dict[str, Any]) -> None:
        """Nothing may be overwritten, unless an edit with these same settings wrote it."""
        stored = None
        if self.manifest.exists():
            stored = read_json(self.manifest)
        if isinstance(stored, dict) and "settings" in stored:
            if changed := Identity(settings).differences(stored["settings"]):
                raise CuelabError(f"{self.root} was made with {changed}. Choose a new OUT.")
        elif stored is not None or self._holds_files():
            raise CuelabError(f"{self.root} is in use for something else. Choose a new OUT.")

    @contextmanager
    def locked(self, name: PathLike) -> Iterator[None]:
        """Keep other processes out. A remote store has no locks. `name` is for the message."""
        if not self.root.is_local:
            yield
            return
        try:
            held = filelock.FileLock((self.state / "lock").path).acquire(timeout=0)
        except filelock.Timeout:
            raise CuelabError(f"Another process is writing to {name}.") from None
        with held:
            yield


def _overlaps(output: Output, source: Place, shards: Sequence[Shard]) -> bool:
    source_folder = f"{source}/"
    output_folder = f"{output.root}/"
    if output_folder.startswith(source_folder) or source_folder.startswith(output_folder):
        return True
    # Through links, two folders that lie apart can still share a file.
    inputs = set()
    outputs = set()
    for shard in shards:
        inputs.add(str(locate(shard.place)))
        outputs.add(str(locate(output.copy_of(shard))))
    return not inputs.isdisjoint(outputs)


def choose_output(corpus: PathLike, out: PathLike, shards: Sequence[Shard]) -> Output:
    """`out` is a file if its name has a shard's suffix, and otherwise a folder."""
    root = locate(out)
    output = Output(root, is_file=format_of(root) is not None)
    if _overlaps(output, locate(corpus), shards):
        raise CuelabError(
            f"{out} overlaps {corpus}, which is never written to. Choose another OUT."
        )
    if output.is_file and (len(shards) > 1 or format_of(shards[0].place) != format_of(root)):
        raise CuelabError(f"The output keeps the layout of {corpus}, so {out} must be a folder.")
    return output

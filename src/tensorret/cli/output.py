"""The output folder. Results move into it when a run ends, and replace only results of earlier runs."""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs
import xxhash

from tensorret.core.errors import TensorretError
from tensorret.data.folders import MARKER

LEDGER = ".tensorret-files"
"""Lists the checksum and the name of each file that was written to a folder, which tells ours from others."""

DEFAULT_PARENT = "outputs"


class Output:
    """Claims a folder for one run, which writes under `staging` and then calls `publish`.

    Args:
        requested: The user's choice; None for a new folder.
        files: What the run is known to write, so that a clash ends it before the work rather than after.
        sources: Folders of the user's images, which a new folder stays out of.
    """

    def __init__(
        self, requested: Path | None, label: str, files: Iterable[str], sources: Iterable[Path]
    ) -> None:
        if requested and requested.exists() and not requested.is_dir():
            raise TensorretError(f"output={requested} is a file. Name a folder.")
        self._created = requested is None or not requested.exists()
        self.folder = requested or _new_folder(label, sources)
        self._refuse_clashes(files)
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._created:  # a folder of the user's may hold photos, which the mark would hide from a walk
            (self.folder / MARKER).touch()
        self.staging = Path(tempfile.mkdtemp(prefix=".tensorret-run-", dir=self.folder))

    def publish(self) -> list[str]:
        """Move the results in, and return the names of the top-level files and folders among them."""
        files = sorted(path for path in self.staging.rglob("*") if not path.is_dir())
        names = [path.relative_to(self.staging).as_posix() for path in files]
        try:
            self._refuse_clashes(names)
        except TensorretError as error:
            raise TensorretError(f"{error}\nThis run's results are in {self.staging}.") from None
        self._clear_sub_folders()
        with (self.folder / LEDGER).open("ab") as ledger:
            ledger.writelines(_entry(self.staging, name) + b"\n" for name in names)
        for path, name in zip(files, names, strict=True):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(self.folder / name)
        shutil.rmtree(self.staging)
        return list(dict.fromkeys("".join(name.partition("/")[:2]) for name in names))

    def abandon(self) -> None:
        """Leave things as they were before a run that failed."""
        shutil.rmtree(self.staging, ignore_errors=True)
        with suppress(OSError):
            if self._created and [path.name for path in self.folder.iterdir()] == [MARKER]:
                shutil.rmtree(self.folder)
                if self.folder.parent.name == DEFAULT_PARENT:
                    self.folder.parent.rmdir()

    def _clear_sub_folders(self) -> None:
        """A sub-folder is one result, such as a generated data set, so an earlier run's part of it goes."""
        ours = self._ledger()
        for new in filter(Path.is_dir, self.staging.iterdir()):
            for path in filter(Path.is_file, sorted((self.folder / new.name).rglob("*"))):
                if _entry(self.folder, path.relative_to(self.folder).as_posix()) in ours:
                    path.unlink()
                    with suppress(OSError):
                        path.parent.rmdir()

    def _ledger(self) -> set[bytes]:
        ledger = self.folder / LEDGER
        return set(ledger.read_bytes().split(b"\n")) if ledger.is_file() else set()

    def _refuse_clashes(self, names: Iterable[str]) -> None:
        ours = self._ledger()
        for name in names:
            path = self.folder / name
            if os.path.lexists(path) and not (path.is_file() and _entry(self.folder, name) in ours):
                raise TensorretError(
                    f"{path} was written or changed by something else, and will not be overwritten."
                    " Move it, or choose another output=."
                )


def _entry(folder: Path, name: str) -> bytes:
    digest = xxhash.xxh3_64()
    with (folder / name).open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return os.fsencode(f"{digest.hexdigest()} {name}")


def _new_folder(label: str, sources: Iterable[Path]) -> Path:
    """Make one under the working folder, unless that is among the user's images or cannot be written to."""
    here = Path.cwd()
    parent = here / DEFAULT_PARENT
    among_images = any(parent.resolve().is_relative_to(source.resolve()) for source in sources)
    if among_images or parent.is_file() or not os.access(here, os.W_OK):
        parent = platformdirs.user_cache_path("tensorret", appauthor=False) / DEFAULT_PARENT
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}"
    for attempt in itertools.count(1):
        folder = parent / (name if attempt == 1 else f"{name}_{attempt}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder

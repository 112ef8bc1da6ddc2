"""Fetching and unpacking a benchmark's archives, with resume."""

import gzip
import http.client
import shutil
import tarfile
import urllib.error
import urllib.request
import zlib
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from tensorret.core.errors import TensorretError
from tensorret.core.progress import notice, track

TIMEOUT_SECONDS = 30
BLOCK = 1 << 20
MAX_EXPANSION = 200  # photos do not compress at all, and lists of names about tenfold


def fetch(url: str, archives: Mapping[str, str], root: Path) -> None:
    """Make sure that each named folder exists under `root`, by unpacking its `.tgz` archive.

    An archive that is not in `root` yet is downloaded from under `url`.
    """
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        for folder, name in archives.items():
            if (root / folder).is_dir():
                continue
            try:
                if (root / name).is_file():
                    unpack(root / name, root / folder)
                else:
                    _download_and_unpack(f"{url.rstrip('/')}/{name}", root / f"{name}.partial", root / folder)
            except (OSError, ValueError, http.client.HTTPException, TensorretError) as error:
                cause = " ".join(str(error).split()).rstrip(".")
                raise TensorretError(
                    f"Could not get {name}: {cause}.\n"
                    f"Run again to resume, or put {' and '.join(archives.values())} from {url} into {root}, "
                    "or give data.root=DIR."
                ) from None


def unpack(archive: Path, folder: Path) -> None:
    """Write a `.tgz` archive's regular files to a new folder, which appears whole or not at all."""
    staging = folder.with_name(f".{folder.name}.unpacking")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    room = MAX_EXPANSION * max(archive.stat().st_size, BLOCK)
    try:
        with gzip.open(archive) as stream, track(f"Unpacking {folder.name}", None, "files") as advance:
            with tarfile.open(fileobj=stream, mode="r|") as tar:
                for member in tar:
                    name = PureWindowsPath(member.name)  # which splits at either slash, and knows drives
                    if name.anchor or ".." in name.parts or any(":" in part for part in name.parts):
                        raise TensorretError(
                            f"the archive would write outside its folder, to {member.name!r}"
                        )
                    if (room := room - member.size) < 0:
                        raise TensorretError(f"the archive unpacks to over {MAX_EXPANSION} times its size")
                    if member.isfile() and (content := tar.extractfile(member)):  # never a link or a device
                        (target := staging.joinpath(*name.parts)).parent.mkdir(parents=True, exist_ok=True)
                        with target.open("wb") as file:
                            shutil.copyfileobj(content, file)
                        advance(1)
            while stream.read(BLOCK):  # gzip compares its checksum only at the very end
                pass
        staging.rename(folder)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError):
        raise TensorretError("it is damaged, or is a login page rather than an archive") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _download_and_unpack(url: str, partial: Path, folder: Path) -> None:
    notice(f"Downloading {url} to {partial.parent}")
    while not _continue(url, partial):
        pass
    try:
        unpack(partial, folder)
    except TensorretError:  # resuming a bad file would never mend it
        partial.unlink()
        raise
    partial.unlink()


def _continue(url: str, partial: Path) -> bool:
    """Add to a partial file, and say whether it is whole. An attempt that gets no further raises."""
    start = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if start and error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return True
        raise
    length, done = int(response.headers.get("Content-Length", 0)), 0
    mode = "ab" if response.status == http.HTTPStatus.PARTIAL_CONTENT else "wb"
    with (
        response,
        partial.open(mode) as file,
        track("Downloading", length // BLOCK or None, "MiB") as advance,
    ):
        try:
            while block := response.read1(BLOCK):
                file.write(block)
                advance((done + len(block)) // BLOCK - done // BLOCK)
                done += len(block)
            whole = done >= length
        except (ConnectionError, TimeoutError, http.client.IncompleteRead):
            whole = False
    if not whole and partial.stat().st_size <= start:
        raise ConnectionError("the connection keeps breaking")
    return whole

"""Comparing the images that were given with those that an index holds."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tensorret.core.errors import ImageError
from tensorret.core.progress import track
from tensorret.data.images import ImageInput, content_digest
from tensorret.index.inputs import Given, Inputs, distinct_name
from tensorret.index.view import moved_along
from tensorret.store.catalogue import Entry
from tensorret.store.files import stamp_of


class Task(NamedTuple):
    """An image to extract, and the key of the one that it replaces."""

    name: str
    image: ImageInput
    stamp: str | None
    replaces: int | None


@dataclass
class Plan:
    """What brings an index up to date.

    Attributes:
        updated: Entries whose features hold, with their new name, path or stamp.
        overwritten: Keys of images whose file and name another image of the index has taken.
        missing: Entries whose files have gone from the given folders.
    """

    tasks: list[Task] = field(default_factory=list)
    updated: list[Entry] = field(default_factory=list)
    overwritten: list[int] = field(default_factory=list)
    missing: list[Entry] = field(default_factory=list)
    renamed: list[str] = field(default_factory=list)
    unchanged: int = 0


class _Pending(NamedTuple):
    given: Given
    stamp: str | None
    old: Entry | None
    digest: bytes | None


def make_plan(
    stored: Sequence[Entry], inputs: Inputs, next_key: int, home: str | None, folder: Path | None
) -> Plan:
    """A file is known by its path and judged by its content, which is read only if its stamp has changed."""
    given = _once_each(inputs.images)
    listed = {str(each.image) for each in given if isinstance(each.image, Path)}
    entries = {entry.key: _relocated(entry, listed, home, folder) for entry in stored}
    plan, pending = Plan(), []
    by_path = {entry.path: entry for entry in entries.values() if entry.path}
    by_name = {entry.name: entry for entry in entries.values()}
    with track("Checking", len(given)) as advance:
        for each in given:
            path = str(each.image) if isinstance(each.image, Path) else None
            old = by_name.get(str(each.name)) if each.fixed else by_path.get(path) if path else None
            stamp = _stamp(each.image)
            untouched = old is not None and stamp is not None and (old.path, old.stamp) == (path, stamp)
            digest = _digest(each.image) if old and not untouched else None
            if old and (untouched or digest == old.digest):
                entries[old.key] = old._replace(path=path, stamp=stamp)
                plan.unchanged += 1
            else:
                pending.append(_Pending(each, stamp, old, digest))
            advance(1)
    gone = [e for e in entries.values() if e.path and e.path not in listed and _has_gone(e.path)]
    moves = _find_moves(pending, gone, entries)
    former, kept = _former_folders(pending, moves, gone), {entry.key for entry in moves.values()}
    lost = {entry.name: entry for entry in _below(former, gone) if entry.key not in kept}
    for i, waiting in enumerate(pending):  # a file that has changed since its folder moved keeps its name
        if i not in moves and waiting.old is None and (old := lost.pop(str(waiting.given.name), None)):
            pending[i] = waiting._replace(old=old)
            kept.add(old.key)
    plan.missing = [entry for entry in _below([*inputs.folders, *former], gone) if entry.key not in kept]
    _assign(plan, pending, moves, entries, next_key)
    plan.updated = [entries[old.key] for old in stored if entries[old.key] != old]
    return plan


def _assign(
    plan: Plan, pending: list[_Pending], moves: dict[int, Entry], entries: dict[int, Entry], next_key: int
) -> None:
    """Name each pending image, and make it a rename or a task."""
    moved = {entry.key for entry in moves.values()}
    taken = {entry.name for entry in entries.values() if entry.key not in moved}
    taken |= {each.old.name for each in pending if each.old}
    for i, (given, stamp, old, _) in enumerate(pending):
        if given.name is None:  # numbered, so that the ids of such images follow the order of adding
            given, next_key = given._replace(name=f"image-{next_key:08d}"), next_key + 1
        name = old.name if old else distinct_name(given, taken)
        replaces = old.key if old and old.key not in moved else None
        if i not in moves:
            plan.tasks.append(Task(name, given.image, stamp, replaces))
            continue
        entries[moves[i].key] = moves[i]._replace(name=name, path=str(given.image), stamp=stamp)
        plan.overwritten += [] if replaces is None else [replaces]
        if name == moves[i].name:
            plan.unchanged += 1
        else:
            plan.renamed.append(name)


def _find_moves(pending: list[_Pending], gone: list[Entry], entries: dict[int, Entry]) -> dict[int, Entry]:
    """Pair pending files, by their place in the list, with entries whose content has left its path."""
    left: dict[bytes, list[Entry]] = {}
    for entry in [*gone, *(each.old for each in pending if each.old and not each.given.fixed)]:
        left.setdefault(entry.digest, []).append(entries[entry.key])
    moves = {}
    files = [
        i for i, each in enumerate(pending) if isinstance(each.given.image, Path) and not each.given.fixed
    ]
    with track("Looking for renamed files", len(files)) as advance:
        for i in files if left else ():
            if twins := left.get(pending[i].digest or _digest(pending[i].given.image) or b""):
                same_name = [j for j, entry in enumerate(twins) if entry.name == pending[i].given.name]
                moves[i] = twins.pop(same_name[0] if same_name else 0)
            advance(1)
    return moves


def _former_folders(pending: list[_Pending], moves: dict[int, Entry], gone: list[Entry]) -> list[Path]:
    """Folders that have been moved to a given one: most of their files turned up there."""
    arrivals = Counter(
        Path(str(entry.path)).parents[entry.name.count("/")]
        for i, entry in moves.items()
        if entry.name == pending[i].given.name and Path(str(entry.path)).as_posix().endswith(f"/{entry.name}")
    )
    return [
        folder
        for folder, count in arrivals.items()
        if not folder.exists() and 2 * count > len(_below([folder], gone))
    ]


def _has_gone(path: str) -> bool:
    """A file that is only out of reach, behind a locked folder or a link to an absent drive, has not."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        nearest = next(filter(os.path.lexists, Path(path).parents), None)
        return nearest is None or os.path.exists(nearest)  # noqa: PTH110
    except OSError:
        pass
    return False


def _below(folders: Iterable[Path], entries: Iterable[Entry]) -> list[Entry]:
    starts = tuple(str(folder).rstrip(os.sep) + os.sep for folder in folders)
    return [entry for entry in entries if str(entry.path).startswith(starts)]


def _relocated(entry: Entry, listed: set[str], home: str | None, folder: Path | None) -> Entry:
    if entry.path is None or entry.path in listed:
        return entry
    moved = moved_along(entry.path, home, folder)
    if moved != entry.path and (moved in listed or (Path(moved).exists() and not Path(entry.path).exists())):
        return entry._replace(path=moved)
    return entry


def _once_each(images: Iterable[Given]) -> list[Given]:
    """Overlapping folders list a file twice."""
    unique: dict[object, Given] = {}
    for i, each in enumerate(images):
        unique.setdefault(each.image if isinstance(each.image, Path) and not each.fixed else i, each)
    return list(unique.values())


def _stamp(image: ImageInput) -> str | None:
    try:
        return stamp_of(image) if isinstance(image, Path) else None
    except OSError:  # extraction will give the reason
        return None


def _digest(image: ImageInput) -> bytes | None:
    try:
        return content_digest(image)
    except ImageError:
        return None

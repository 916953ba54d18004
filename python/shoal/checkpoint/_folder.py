"""A checkpoint's folder, where renaming the index replaces one save with the next."""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shoal.checkpoint import _index
from shoal.checkpoint._errors import Fault

PathLike = str | os.PathLike[str]

_REMOVING_THREADS = 4


def exists(path: PathLike) -> bool:
    """Whether a save to this folder has finished. An interrupted first save leaves none."""
    return Path(path, _index.NAME).exists()


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise Fault(f"{folder} is a file; give a folder") from None
    for path in missing:
        sync(path.parent)


def replace(path: Path, write: Callable[[Path], object]) -> None:
    """Puts the file that `write` makes at `path`, atomically and durably."""
    make(path.parent)
    with tempfile.TemporaryDirectory(prefix=".shoal-export-", dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        write(draft)
        sync(draft)
        draft.replace(path)
    sync(path.parent)


@contextlib.contextmanager
def locked(folder: Path, *, writing: bool) -> Iterator[None]:
    """Makes other jobs wait, since a save removes the files that they may be using."""
    with contextlib.ExitStack() as stack:
        # Some network file systems have no locks, and a missing folder is reported on reading it.
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # For forked children too.
        yield


def begin(folder: Path) -> str:
    """Makes a subfolder for a new save's files, and returns its name."""
    remove_unused(folder)
    name = _index.SHARDS_PREFIX + secrets.token_hex(8)
    (folder / name).mkdir()
    return name


def commit(folder: Path, index: _index.Index) -> None:
    """Makes the new save, whose files must be on the disk, the folder's checkpoint."""
    draft = folder / index["folder"] / _index.NAME
    draft.write_bytes(_index.serialize(index))
    for path in (draft, draft.parent, folder):
        sync(path)
    draft.replace(folder / _index.NAME)
    _remove_all_but(folder, index["folder"])


def remove_unused(folder: Path) -> None:
    """Removes what failed saves have left. An unreadable index may need any of it."""
    with contextlib.suppress(Fault, OSError):
        if not exists(folder):
            _remove_all_but(folder, None)
        elif len(_subfolders(folder)) > 1:
            _remove_all_but(folder, _index.read(folder)["folder"])


def _subfolders(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if _index.SHARDS_PATTERN.fullmatch(name)]


def _remove_all_but(folder: Path, kept: str | None) -> None:
    sync(folder)  # Until then, a power cut could bring back an index that needs the old files.
    for name in _subfolders(folder):
        if name != kept and not (folder / name).is_symlink():
            # Freeing a file's blocks waits for the disk, so several go at once.
            with ThreadPoolExecutor(_REMOVING_THREADS) as pool:
                for path in (folder / name).glob("*.safetensors"):
                    pool.submit(path.unlink)
            shutil.rmtree(folder / name, ignore_errors=True)

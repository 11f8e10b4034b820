"""The disk cache's folder: who may open it, the locks on its files, and the count of its bytes."""

import fcntl
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

DISK_BLOCK = 4096
"""Sizes are rounded up to this, and the file with the total takes one."""
PART = ".part"
"""Ends the name of an entry that is being written."""
TOTAL_SECONDS = 20.0
"""How long a process waits for another one that makes room."""

_OWN_NAME = re.compile(rf"[0-9a-f]{{32}}({re.escape(PART)})?")
_DEFAULT_SHARE, _MOST_SHARE = 0.25, 0.9
"""Of the space that would be free without the cache. Whatever the limit, checkpoints and logs need some too."""
_MOST_BY_DEFAULT = 64 * 2**30
_KEPT = 0.9
"""The part of the limit that is left after an eviction, so that the folder need not be listed for each entry."""


class CacheFolder:
    """Holds no state of its own, so it may be removed at any time. Its methods raise OSError."""

    def __init__(self, parent: str, limit: int | None) -> None:
        self.path, self._given_limit = os.path.join(parent, f"raysample-cache-{os.getuid()}"), limit

    def create(self) -> None:
        if not os.path.lexists(self.path):
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            os.makedirs(self.path, 0o700, exist_ok=True)
        self.require_private()

    def require_private(self) -> None:
        """Another user could read the data in a folder of theirs, or put other data there."""
        status = os.lstat(self.path)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise PermissionError(f"{self.path} is not a folder that only this user can open")

    def trim(self) -> int:
        """Evict down to the limit, and return that."""
        self.create()
        with self._total() as (used, save):
            if used > (limit := self._limit(used)):
                save(self._evict(limit))
        return limit

    def reserve(self, part: int, size: int) -> bool:
        """Make room for so many bytes, and extend an open file to them, so that a listing counts them."""
        needed = _on_disk(size)
        with self._total() as (used, save):
            if needed + DISK_BLOCK > (limit := self._limit(used)):
                return False
            if used + needed > limit:
                save(used := self._evict(int(limit * _KEPT) - needed))
            if used + needed > limit:  # Others are writing.
                return False
            save(used + needed)
            os.ftruncate(part, size)
            if sys.platform == "linux":  # So that the free space shows it too.
                os.posix_fallocate(part, 0, size)
        return True

    def finish(self, entry: str) -> None:
        with self._total():  # A listing could miss a file that is renamed meanwhile.
            os.replace(entry + PART, entry)

    def _limit(self, used: int) -> int:
        space = shutil.disk_usage(self.path).free + used
        # One look at a row, with the default limit, is not to empty what a job filled under a larger one.
        default = max(used, min(int(space * _DEFAULT_SHARE), _MOST_BY_DEFAULT))
        return min(self._given_limit or default, int(space * _MOST_SHARE))

    @contextmanager
    def _total(self) -> Iterator[tuple[int, Callable[[int], object]]]:
        """The bytes in use, locked, and a way to change them. After a kill they may be too many, until an eviction."""

        def save(total: int) -> None:
            os.pwrite(descriptor, b"%32d" % total, 0)

        with locked(f"{self.path}/total", TOTAL_SECONDS) as descriptor:
            text = os.pread(descriptor, 32, 0).strip()
            if text.isdigit():
                used = int(text)
            else:  # Count once: each listing may take a file that a writer is about to lock for a killed writer's.
                save(used := self._evict(float("inf")))
            yield used, save

    def _evict(self, most: float) -> int:
        """Remove what killed writers left, and then the least recently used. Returns the bytes that remain."""
        used, entries = DISK_BLOCK, []
        for file in list(os.scandir(self.path)):
            with suppress(FileNotFoundError):
                if _OWN_NAME.fullmatch(file.name) and not (file.name.endswith(PART) and _remove_unlocked(file.path)):
                    used += (size := _on_disk(file.stat().st_size))
                    if not file.name.endswith(PART):
                        entries.append((file.stat().st_atime_ns, size, file.path))
        for _, size, path in sorted(entries):
            if used <= most:
                break
            with suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        return used


@contextmanager
def locked(path: str, seconds: float) -> Iterator[int]:
    """The file at a path, made if need be, or a TimeoutError. The kernel frees the lock of a process that is killed.

    Its last holder may have renamed or removed it: see `is_at`.
    """
    deadline, pause = time.monotonic() + seconds, 0.0005
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise TimeoutError(f"another process keeps {path} locked")
            time.sleep(pause := min(2 * pause, 0.02))
        yield descriptor
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # To close it would not do, if a fork has copied it.
        with suppress(OSError):
            os.close(descriptor)


def is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def remove_own(descriptor: int, path: str) -> None:
    """Unless the path has since become another file's."""
    with suppress(OSError):
        if is_at(descriptor, path):
            os.unlink(path)


def _remove_unlocked(path: str) -> bool:
    with suppress(TimeoutError), locked(path, 0) as descriptor:
        remove_own(descriptor, path)
        return True
    return False


def _on_disk(size: int) -> int:
    return -(-size // DISK_BLOCK) * DISK_BLOCK

"""Keeps a results file safe: locks it, drops rows from it, and appends to it."""

import fcntl
import io
import mmap
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from stateline.console import logger
from stateline.entrypoints.server.batch.result_rows import StoredAnswer, find_answers
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import InvalidArgumentError, StatelineError


class ResultsFile:
    """The output of one run. `answers` are those that earlier runs left in it.

    A pipe or a device has none, and is only written to. Wherever a run is killed, the answers
    that it was to keep are whole.
    """

    def __init__(self, path: Path) -> None:
        self.answers: list[StoredAnswer] = []
        self._is_stream = path.exists() and not path.is_file()
        # Resolved, or a rewrite would replace a link and not its file.
        self._path = path if self._is_stream else Path(os.path.realpath(path))
        self._size = 0
        with self._explained():
            self._file = io.FileIO(path, "a") if self._is_stream else _open_locked(self._path)

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["ResultsFile"]:
        with closing(cls(path)) as results:
            results._scan()
            yield results
            results._sync()

    def close(self) -> None:
        self._file.close()

    def read(self, answer: StoredAnswer) -> JsonObject:
        row: JsonObject = msgspec.json.decode(self._read(answer.start, answer.end))
        return row

    def keep_only(self, answers: list[StoredAnswer]) -> None:
        """Drop everything else from the file. The offsets in `answers` no longer hold after it."""
        if self._is_stream:
            return
        with self._explained():
            self._check_untouched()
            starts = [0, *(answer.end + 1 for answer in answers)]
            between = zip(starts, (answer.start for answer in answers), strict=False)
            gaps = [(start, end) for start, end in between if start != end]
            if not (gaps and self._rewrite(answers)):
                self._trim_in_place(answers, gaps)
            self._size = self._file.seek(0, os.SEEK_END)

    def append(self, row: bytes) -> None:
        with self._explained():
            self._check_untouched()
            try:
                rest = memoryview(row)
                while rest:  # a disk that fills takes a part, and only then fails
                    rest = rest[self._file.write(rest) :]
            except OSError:
                with suppress(OSError):  # a stream can't take its part back
                    self._file.truncate(self._file.seek(self._size))
                raise
            self._size += len(row)

    def _scan(self) -> None:
        if not self._is_stream:
            with self._explained(), open(self._file.fileno(), "rb", closefd=False) as lines:
                self.answers = find_answers(self._path, lines)
                self._size = lines.tell()

    def _sync(self) -> None:
        """Flush to disk. A network file system may report a full disk only now."""
        if not self._is_stream:
            with self._explained():
                os.fsync(self._file.fileno())
                self._check_untouched()

    def _read(self, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), end - start, start)

    def _rewrite(self, answers: list[StoredAnswer]) -> bool:
        """Replace the file by a copy with only these rows. Return False if none can be made."""
        draft = self._path.with_name(f".{self._path.name}.rewriting")
        status = os.fstat(self._file.fileno())
        needed = sum(answer.end + 1 - answer.start for answer in answers)
        # A rename would also leave the file's other hard links behind.
        if shutil.disk_usage(draft.parent).free < needed or status.st_nlink > 1:
            return False
        copy = None
        try:
            draft.unlink(missing_ok=True)  # a run that was killed may have left one
            copy = _open_locked(draft, os.O_EXCL)
            os.fchmod(copy.fileno(), stat.S_IMODE(status.st_mode))
            with open(copy.fileno(), "wb", closefd=False) as rows:
                rows.writelines(self._read(each.start, each.end) + b"\n" for each in answers)
            os.fsync(copy.fileno())
            draft.replace(self._path)
            self._file, copy = copy, self._file
            return True
        except OSError:
            return False
        finally:
            if copy:
                copy.close()
                draft.unlink(missing_ok=True)

    def _trim_in_place(self, answers: list[StoredAnswer], gaps: list[tuple[int, int]]) -> None:
        """Cut off what follows the last answer, and blank what lies between answers.

        Spaces before a row are valid JSON, so no answer has to move and no room is needed.
        """
        descriptor = self._file.fileno()
        for start, end in gaps:
            # Page by page from the end, so that a kill leaves the start of a row, as a crash does.
            while end > start:
                page = max(start, (end - 1) // mmap.PAGESIZE * mmap.PAGESIZE)
                os.pwrite(descriptor, b" " * (end - page), page)
                end = page
        starts = {answer.start for answer in answers}
        for answer in answers:
            if answer.end not in starts and self._read(answer.end, answer.end + 1) != b"\n":
                os.pwrite(descriptor, b"\n", answer.end)
        if (size := answers[-1].end + 1 if answers else 0) < self._size:
            self._file.truncate(size)

    def _check_untouched(self) -> None:
        """Fail if another program has changed the file. The lock binds only other runs."""
        if self._is_stream:
            return
        if not _is_at(self._path, self._file) or self._path.stat().st_size != self._size:
            raise StatelineError(
                f"Another program moved or changed {self._path} during the run. Run again, "
                "which will resume from what is there."
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StatelineError(
                f"Can't write {self._path}: {error.strerror}. A rerun will resume."
            ) from None


def _open_locked(path: Path, flags: int = 0) -> io.FileIO:
    """Open or create a file for this run alone. The lock ends with the process, however it ends."""
    file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o666), "r+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_taken = not _is_at(path, file)  # the holder has just rewritten it
    except BlockingIOError:
        is_taken = True
    except OSError as error:  # as on Lustre without its flock option
        logger.warning("Can't lock %s: %s. Start no second run on it.", path, error.strerror)
        is_taken = False
    if is_taken:
        file.close()
        raise InvalidArgumentError(
            f"Another run is writing {path}. Wait for it to end, or name another file with -o."
        )
    return file


def _is_at(path: Path, file: io.FileIO) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))

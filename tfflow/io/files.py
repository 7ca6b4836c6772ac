"""File system operations with one-line errors: reads, atomic writes, versioned JSON documents and directory locks."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tfflow.core.errors import InputError
from tfflow.io.paths import Location, PathLike, remove_directory, to_local_path, to_location

_TEMPORARY_NAME = re.compile(r"\.partial-[0-9a-f]{32}(\.\w+)?")
_LOCK_FILE_NAME = ".tfflow.lock"
_SCRATCH_PREFIX = ".tfflow-scratch-"


@contextlib.contextmanager
def translate_os_errors(path: PathLike, action: str) -> Iterator[None]:
    """Re-raises an OSError as the InputError "`path`: cannot be `action`: reason"."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be {action}: {error.strerror or error}") from None


def read_bytes(path: PathLike) -> bytes:
    """Reads a local file or a URL."""
    with translate_os_errors(path, "read"):
        return to_location(path).read_bytes()


def read_text(path: PathLike) -> str:
    """Reads a UTF-8 file, with or without a byte order mark."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text; save it as UTF-8") from None


def list_directory(directory: Location) -> list[str]:
    """Returns the sorted entry names of `directory`, or an empty list if it does not exist."""
    with translate_os_errors(directory, "listed as a directory"):
        if not directory.exists():
            return []
        return sorted(path.name for path in directory.iterdir())


def list_visible_names(directory: Location) -> list[str]:
    """Returns the names from `list_directory` that do not start with a dot."""
    return [name for name in list_directory(directory) if not name.startswith(".")]


def make_temporary_path[LocationT: Location](target: LocationT) -> LocationT:
    """Returns a unique hidden path with the parent directory and the suffix of `target`."""
    suffix = Path(target.name).suffix
    return target.parent / f".partial-{uuid.uuid4().hex}{suffix}"  # type: ignore[return-value]


@contextlib.contextmanager
def write_atomically[LocationT: Location](target: LocationT) -> Iterator[LocationT]:
    """Yields a temporary path to write to, and renames that file to `target` if the block succeeds."""
    temporary_path = make_temporary_path(target)
    with translate_os_errors(target, "written"):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_bytes(path: PathLike, data: bytes) -> None:
    """Writes a local file or a URL atomically, and creates missing parent directories."""
    with write_atomically(to_location(path)) as temporary_path:
        temporary_path.write_bytes(data)


@contextlib.contextmanager
def create_directory_atomically(target: Location) -> Iterator[Location]:
    """Yields a directory to fill, which is renamed to `target` if the block succeeds and removed if it fails.

    A bucket cannot rename a directory, so for a URL this yields `target` itself.
    """
    staging_directory = make_temporary_path(target) if isinstance(target, Path) else target
    with translate_os_errors(target, "written"), contextlib.ExitStack() as rollback:
        staging_directory.mkdir(parents=True, exist_ok=True)
        rollback.callback(remove_directory, staging_directory)
        yield staging_directory
        if staging_directory != target:
            staging_directory.replace(target)
        rollback.pop_all()


def write_json(path: PathLike, content: object) -> None:
    """Writes `content` atomically as indented JSON."""
    write_bytes(path, json.dumps(content, indent=1).encode() + b"\n")


def read_json(path: PathLike) -> Any:
    """Reads and decodes a JSON file."""
    data = read_bytes(path)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is corrupt, or is not JSON: {error}") from None


def write_document(path: PathLike, content: dict[str, Any], *, version: int) -> None:
    """Writes `content` as a JSON object with the additional key "format_version"."""
    write_json(path, {"format_version": version, **content})


def read_document(path: PathLike, *, max_version: int) -> dict[str, Any]:
    """Reads the content that `write_document` wrote, and rejects a format version above `max_version`."""
    content: dict[str, Any] = read_json(path)
    try:
        version = content.pop("format_version")
    except KeyError, TypeError, AttributeError:
        raise InputError(f"{path}: is corrupt, or was not written by tfflow") from None
    check_version(path, version, max_version=max_version)
    return content


def check_version(path: PathLike, version: object, *, max_version: int) -> None:
    """Raises an InputError unless the format `version` of the file `path` is from 1 to `max_version`."""
    if version not in range(1, max_version + 1):
        raise InputError(
            f"{path}: has format version {version}, and this release reads up to {max_version}; upgrade tfflow"
        )


def _remove_temporary_files(locked_directory: Path) -> None:
    """Removes the incomplete files and directories that killed processes left behind."""
    with translate_os_errors(locked_directory, "written"):
        for name in filter(_TEMPORARY_NAME.fullmatch, list_directory(locked_directory)):
            path = locked_directory / name
            if os.path.isdir(path):
                remove_directory(path)
            else:
                path.unlink(missing_ok=True)


def _call_ignoring_os_errors(function: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):
        function()


@contextlib.contextmanager
def lock_directory(directory: Location) -> Iterator[None]:
    """Locks `directory` against other runs until the block or the process ends, and removes stale temporary files.

    A missing directory is created, and removed on exit if it is still empty. A bucket has no locks, so its temporary
    files may belong to a running process and are kept.
    """
    import filelock  # Imported lazily, because it would take a tenth of the time of `--help`.

    with contextlib.ExitStack() as stack:
        if isinstance(directory, Path):
            if not list_directory(directory) and not directory.exists():
                stack.callback(_call_ignoring_os_errors, directory.rmdir)
            lock_path = directory / _LOCK_FILE_NAME
            with translate_os_errors(directory, "written"):
                try:
                    stack.enter_context(filelock.FileLock(lock_path, blocking=False))
                except filelock.Timeout:
                    raise InputError(f"{directory}: is in use by another run of tfflow") from None
            stack.callback(_call_ignoring_os_errors, lock_path.unlink)
            _remove_temporary_files(directory)
        yield


@contextlib.contextmanager
def _acquire_scratch_directory(directory: Path) -> Iterator[None]:
    """Locks `directory` and removes it on exit. Raises filelock.Timeout, an OSError, if another process owns it."""
    import filelock

    # The lock file is outside the directory, so that a directory in use never exists without its lock.
    lock_path = directory.with_name(f"{directory.name}.lock")
    with filelock.FileLock(lock_path, blocking=False):
        try:
            yield
        finally:
            remove_directory(directory)
            _call_ignoring_os_errors(lock_path.unlink)


@contextlib.contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yields a new hidden directory in `parent`, and removes it on exit.

    Scratch directories that killed processes left in `parent` are removed first.
    """
    directory = parent / f"{_SCRATCH_PREFIX}{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        with translate_os_errors(parent, "written"):
            for ancestor in (*reversed(parent.parents), parent):
                if not ancestor.exists():
                    stack.callback(_call_ignoring_os_errors, ancestor.rmdir)
            for stale_directory in list(parent.glob(f"{_SCRATCH_PREFIX}*/")):
                with contextlib.suppress(OSError), _acquire_scratch_directory(stale_directory):
                    pass
            stack.enter_context(_acquire_scratch_directory(directory))
            directory.mkdir()
        yield directory


def _get_file_identity(path: PathLike) -> object:
    """Returns a key that is equal for all names of one file, also on a file system that ignores case."""
    try:
        status = os.stat(path)
    except OSError:
        return Path(path).resolve()
    return status.st_dev, status.st_ino


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike] = ()) -> None:
    """Validates output paths before any work is done.

    Args:
        outputs: The local files that will be written. None entries are skipped.
        inputs: The files that must not be overwritten.

    Raises:
        InputError: If an output cannot be created, or would overwrite an input or another output.
    """
    roles_by_identity = {_get_file_identity(path): "an input" for path in inputs}
    for path in filter(None, outputs):
        resolved_path = to_local_path(path).resolve()
        if os.path.isdir(resolved_path):
            raise InputError(f"{path}: is a directory; specify a file name")
        identity = _get_file_identity(resolved_path)
        if identity in roles_by_identity:
            raise InputError(f"{path}: would overwrite {roles_by_identity[identity]}")
        ancestor = next(parent for parent in resolved_path.parents if os.path.exists(parent))
        if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
            raise InputError(f"{path}: cannot be written: {ancestor} is not a writable directory")
        roles_by_identity[identity] = "another output"

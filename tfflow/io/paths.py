"""Local paths and URLs such as gs://bucket/name behind one subset of the pathlib interface."""

import contextlib
import dataclasses
import os
import posixpath
import re
import shutil
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfflow.core.errors import InputError
from tfflow.core.lazy import tf

PathLike = str | os.PathLike[str]

_URL_PREFIX = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]+)://")
_URL_HOST = re.compile(r"(?:[^/?#]*@)?(?P<host>[\w.:\[\]-]*)(?P<remainder>[^@]*)")
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # Python decodes the non-UTF-8 bytes of a file name to surrogates.


@contextlib.contextmanager
def translate_tensorflow_errors() -> Iterator[None]:
    """Re-raises the errors of TensorFlow's file systems as OSError."""
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(0, error.message.splitlines()[0]) from None


@dataclasses.dataclass(frozen=True)
class Url:
    """A path in a `tf.io.gfile` file system. Its methods have the names and the meaning of `pathlib.Path`'s."""

    text: str

    def __fspath__(self) -> str:
        return self.text

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> Url:
        return Url(posixpath.join(self.text, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.text)

    @property
    def parent(self) -> Url:
        return Url(posixpath.dirname(self.text))

    @translate_tensorflow_errors()
    def exists(self) -> bool:
        return bool(tf.io.gfile.exists(self.text))

    @translate_tensorflow_errors()
    def stat(self) -> types.SimpleNamespace:
        return types.SimpleNamespace(st_size=tf.io.gfile.stat(self.text).length)

    @translate_tensorflow_errors()
    def iterdir(self) -> Iterator[Url]:
        names = tf.io.gfile.listdir(self.text)
        return (self / name.rstrip("/") for name in names)

    @translate_tensorflow_errors()
    def mkdir(self, *, parents: bool, exist_ok: bool) -> None:
        tf.io.gfile.makedirs(self.text)

    @translate_tensorflow_errors()
    def replace(self, target: PathLike) -> None:
        tf.io.gfile.rename(self.text, os.fspath(target), overwrite=True)

    @translate_tensorflow_errors()
    def unlink(self, *, missing_ok: bool) -> None:
        if self.exists() or not missing_ok:
            tf.io.gfile.remove(self.text)

    def open(self, mode: str, buffering: int = -1) -> Any:
        """Opens a `GFile`, which ignores `buffering`."""
        return tf.io.gfile.GFile(self.text, mode)

    @translate_tensorflow_errors()
    def read_bytes(self) -> bytes:
        return bytes(tf.io.read_file(self.text).numpy())

    @translate_tensorflow_errors()
    def write_bytes(self, data: bytes) -> None:
        tf.io.write_file(self.text, data)


Location = Path | Url


def is_url(path: PathLike) -> bool:
    """Checks whether `path` starts with a URL scheme and "://"."""
    return _URL_PREFIX.match(os.fspath(path)) is not None


def redact_url(path: PathLike) -> str:
    """Reduces a URL to its scheme, host and port, because any other part may hold credentials. A path is unchanged."""
    text = os.fspath(path)
    prefix = _URL_PREFIX.match(text)
    if not prefix:
        return text
    parts = _URL_HOST.fullmatch(text, prefix.end())
    if not parts:  # An "@" follows a "/", so what precedes the "/" may be part of a password.
        return f"{prefix[0]}..."
    return prefix[0] + parts["host"] + ("/..." if parts["remainder"] else "")


def to_local_path(path: PathLike) -> Path:
    """Converts `path` to a `Path`, and rejects a URL."""
    if is_url(path):
        raise InputError(
            f"{redact_url(path)}: must be a local path; only records, work directories and exports may be in a bucket"
        )
    return Path(path)


def to_location(path: PathLike) -> Location:
    """Converts `path` to a `Path` or a `Url`, and rejects a URL scheme that TensorFlow does not support."""
    if isinstance(path, Url):
        return path
    text = os.fspath(path)
    prefix = _URL_PREFIX.match(text)
    if not prefix:
        return Path(text)
    if prefix["scheme"] not in tf.io.gfile.get_registered_schemes():
        raise InputError(f"{redact_url(text)}: TensorFlow has no file system {prefix[0]}")
    return Url(prefix[0] + text[prefix.end() :].rstrip("/"))


def to_tensorflow_location(path: PathLike) -> Location:
    """Converts `path` like `to_location`, and rejects a name that TensorFlow's readers and writers cannot encode."""
    if _SURROGATE.search(os.fspath(path)):
        raise InputError(f"{path}: is not UTF-8, which TensorFlow requires of this directory's name; rename it")
    return to_location(path)


def to_absolute(path: Location) -> Location:
    """Converts `path` to a location that does not depend on the working directory of a process."""
    return path.absolute() if isinstance(path, Path) else path


def remove_directory(directory: Location) -> None:
    """Removes `directory` with its contents, if it exists."""
    if not directory.exists():
        return
    if isinstance(directory, Path):
        shutil.rmtree(directory)
    else:
        with translate_tensorflow_errors():
            tf.io.gfile.rmtree(directory.text)

"""The few file operations that markers, checkpoints and file output need, on any file system.

A URL goes to the Spark session's Hadoop if that knows its scheme, and otherwise to fsspec.
"""

from __future__ import annotations

import os
import posixpath
import re
import shutil
from abc import ABC, abstractmethod
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from offsets.errors import ConfigError
from offsets.extras import require
from offsets.redaction import without_credentials

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):(?://([^/]*))?(/.*|$)", re.DOTALL)
_SCHEME_ALIASES = {"s3a": "s3", "s3n": "s3", "abfss": "abfs", "wasbs": "wasb"}
_DEFAULT_PORTS = {"hdfs": 8020, "webhdfs": 9870, "swebhdfs": 9871}


class Location(ABC):
    """A file or folder. Methods take a path below it; "" is the location itself."""

    # Whether `publish` is atomic and refuses an existing target.
    can_publish = False
    is_local = False

    @abstractmethod
    def exists(self, path: str = "") -> bool: ...

    @abstractmethod
    def names(self, path: str = "") -> list[str]:
        """What a folder holds; nothing if it is missing."""

    @abstractmethod
    def read(self, path: str = "") -> bytes: ...

    @abstractmethod
    def touch(self) -> None: ...

    @abstractmethod
    def remove(self, path: str = "") -> None:
        """Remove a file, or a folder with all in it, if it is there."""

    @abstractmethod
    def is_folder(self) -> bool: ...

    def upload(self, local: Path, path: str) -> None:
        """Move a local file or folder here, durably."""
        raise NotImplementedError

    def publish(self, path: str, target: str) -> bool:
        """Rename in one step. False if `target` exists."""
        try:
            self._rename_unless_taken(path, target)
        except Exception:
            if not self.exists(target):
                raise
            return False
        return True

    def _rename_unless_taken(self, path: str, target: str) -> None:
        raise NotImplementedError


class _Fsspec(Location):
    def __init__(self, url: str) -> None:
        try:
            self._fs, self._root = require("fsspec", "files").url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise ConfigError(
                f"No file system serves {without_credentials(url)}: {without_credentials(error)}"
            ) from None

    def _at(self, path: str) -> str:
        self._fs.invalidate_cache()
        return posixpath.normpath(f"{self._root}/{path}") if path else str(self._root)

    def exists(self, path: str = "") -> bool:
        # fsspec's own exists() answers False to every error, an outage included.
        try:
            return bool(self._fs.info(self._at(path)))
        except FileNotFoundError:
            return False

    def names(self, path: str = "") -> list[str]:
        found = self._fs.ls(self._at(path), detail=False) if self.exists(path) else []
        return [name.rstrip("/").rpartition("/")[2] for name in found]

    def is_folder(self) -> bool:
        return bool(self._fs.isdir(self._at("")))

    def read(self, path: str = "") -> bytes:
        return bytes(self._fs.cat_file(self._at(path)))

    def touch(self) -> None:
        self._fs.makedirs(self._fs._parent(self._root), exist_ok=True)
        self._fs.touch(self._root)

    def remove(self, path: str = "") -> None:
        if self.exists(path):
            self._fs.rm(self._at(path), recursive=True)


class _WebHdfs(_Fsspec):
    can_publish = True

    def upload(self, local: Path, path: str) -> None:
        for file in [local] if local.is_file() else filter(Path.is_file, local.rglob("*")):
            with (
                file.open("rb") as source,
                self._fs.open(str(PurePosixPath(self._at(path), file.relative_to(local))), "wb") as target,
            ):
                shutil.copyfileobj(source, target)

    def _rename_unless_taken(self, path: str, target: str) -> None:
        self._fs.mkdir(self._at(""))
        # Without renameoptions, as in fsspec's move, an existing target is nested into or ignored.
        self._fs._call("RENAME", "put", self._at(path), destination=self._at(target), renameoptions="NONE")


class _Local(Location):
    can_publish = is_local = True

    def __init__(self, root: str) -> None:
        self._root = Path(root).absolute()

    def exists(self, path: str = "") -> bool:
        try:
            return bool((self._root / path).stat())
        except FileNotFoundError:
            return False

    def names(self, path: str = "") -> list[str]:
        return os.listdir(self._root / path) if self.exists(path) else []

    def is_folder(self) -> bool:
        return self._root.is_dir()

    def read(self, path: str = "") -> bytes:
        return (self._root / path).read_bytes()

    def touch(self) -> None:
        self._root.parent.mkdir(parents=True, exist_ok=True)
        self._root.touch()

    def remove(self, path: str = "") -> None:
        if (self._root / path).is_dir():
            shutil.rmtree(self._root / path)
        (self._root / path).unlink(missing_ok=True)

    def upload(self, local: Path, path: str) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        target = self._root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(local, target)
        for each in (target, *target.rglob("*")):
            _sync(each)

    def _rename_unless_taken(self, path: str, target: str) -> None:
        source = self._root / path
        # A rename would replace a file; it does refuse a folder that is not empty.
        (os.rename if source.is_dir() else os.link)(source, self._root / target)
        self.remove(path)
        _sync(self._root)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Hadoop(Location):
    def __init__(self, url: str, spark: Any) -> None:
        self._jvm, self._conf = spark._jvm, spark._jsparkSession.sessionState().newHadoopConf()
        self._gateway, self._url = spark.sparkContext._gateway, url
        self._hadoop = self._jvm.org.apache.hadoop.fs
        scheme = urlsplit(url).scheme or self._hadoop.FileSystem.getDefaultUri(self._conf).getScheme()
        self.can_publish = scheme in ("hdfs", "viewfs", "webhdfs", "swebhdfs")

    def _at(self, path: str) -> Any:
        return self._hadoop.Path(f"{self._url}/{path}" if path else self._url)

    @property
    def _fs(self) -> Any:
        return self._at("").getFileSystem(self._conf)

    def exists(self, path: str = "") -> bool:
        return bool(self._fs.exists(self._at(path)))

    def names(self, path: str = "") -> list[str]:
        if not self.exists(path):
            return []
        paths = self._hadoop.FileUtil.stat2Paths(self._fs.listStatus(self._at(path)))
        # One call for all of them, as "{a,b}"; each py4j call is a round trip.
        joined = self._jvm.org.apache.commons.lang3.ArrayUtils.toString(paths)[1:-1]
        folder = joined and paths[0].getParent().toString().removesuffix("/")
        return list(f",{joined}".split(f",{folder}/")[1:])

    def is_folder(self) -> bool:
        return bool(self._fs.isDirectory(self._at("")))

    def read(self, path: str = "") -> bytes:
        stream = self._fs.open(self._at(path))
        try:
            return bytes(self._jvm.org.apache.commons.io.IOUtils.toByteArray(stream))
        finally:
            stream.close()

    def touch(self) -> None:
        self._fs.create(self._at("")).close()

    def remove(self, path: str = "") -> None:
        self._fs.delete(self._at(path), True)

    def upload(self, local: Path, path: str) -> None:
        self._fs.mkdirs(self._at(path).getParent())
        self._fs.copyFromLocalFile(self._hadoop.Path(f"file:{local}"), self._at(path))

    def _rename_unless_taken(self, path: str, target: str) -> None:
        # FileSystem.rename would move a folder into an existing target; FileContext refuses.
        self._fs.mkdirs(self._at(""))
        context = self._hadoop.FileContext.getFileContext(self._fs.getUri(), self._conf)
        context.rename(self._at(path), self._at(target), self._gateway.new_array(self._hadoop.Options.Rename, 0))


def locate(url: str | os.PathLike[str], spark: Any = None) -> Location:
    """With a Spark session, a path with no scheme is on Hadoop's default file system, as it is for Spark."""
    url = os.fspath(url)
    scheme = urlsplit(url).scheme
    if spark is not None:
        from py4j.protocol import Py4JJavaError

        file_systems, conf = (
            spark._jvm.org.apache.hadoop.fs.FileSystem,
            spark._jsparkSession.sessionState().newHadoopConf(),
        )
        scheme = scheme or file_systems.getDefaultUri(conf).getScheme()
        try:
            if scheme != "file" and file_systems.getFileSystemClass(scheme, conf):
                return _Hadoop(url, spark)
        except Py4JJavaError:
            pass
    if scheme in ("", "file"):
        return _Local(_get_local_path(url))
    return _WebHdfs(url) if scheme == "webhdfs" else _Fsspec(url)


def _get_local_path(url: str) -> str:
    return url.removeprefix("file://").removeprefix("file:")


class ResolvedPath(NamedTuple):
    url: str
    # Equal for two spellings of one directory. It may hold a secret.
    identity: str
    is_local: bool


def resolve_path(path: str, spark: Any = None) -> ResolvedPath:
    """Where an output path leads. With a Spark session, fs.defaultFS supplies a missing scheme or authority."""
    if spark is not None:
        path = _qualify_path(path, spark)
    match = _URL.fullmatch(path)
    if not match or match[1] == "file":
        return ResolvedPath(path, os.path.realpath(_get_local_path(path)), True)
    scheme = _SCHEME_ALIASES.get(match[1].lower(), match[1].lower())
    authority = match[2] or ""
    if scheme not in ("abfs", "wasb"):
        # Elsewhere, what precedes the "@" is a user and not a container.
        authority = authority.rpartition("@")[2]
    authority = authority.lower().removesuffix(f":{_DEFAULT_PORTS.get(scheme)}")
    return ResolvedPath(path, f"{scheme}://{authority}{posixpath.normpath('/' + match[3].lstrip('/'))}", False)


def _qualify_path(path: str, spark: Any) -> str:
    match = _URL.fullmatch(path)
    if match and (match[2] or match[1] == "file"):
        return path
    hadoop, conf = spark._jvm.org.apache.hadoop.fs, spark._jsparkSession.sessionState().newHadoopConf()
    default = hadoop.FileSystem.getDefaultUri(conf)
    if default.getScheme() == "file" or (match and match[1] != default.getScheme()):
        return path
    if not (path := match[3] if match else path).startswith("/"):
        path = f"{hadoop.FileSystem.get(conf).getWorkingDirectory().toUri().getPath()}/{path}"
    return f"{default.getScheme()}://{default.getAuthority() or ''}{path}"

"""A file or folder in a store that fsspec reaches, with the part of `Path` that we need."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

from toolz import dissoc

from fnhooks.base.messages import redacted

TEMPORARY = ".fnhooks-tmp"
_CACHES = re.compile(r"^((simplecache|filecache|blockcache|cached)::)+")


def parsed(name: str, text: str) -> Url:
    """Checks now that the driver is there. Each process then connects at its first use."""
    import fsspec

    text = _CACHES.sub("", text)  # A cache would serve a best file that has since been replaced.
    protocol, _, rest = text.partition("://")
    if "::" in protocol or re.search(r"::\w+://", rest) or protocol in ("sftp", "ssh"):
        raise ValueError(
            f"{name} must be a local path or in an object store, got {redacted(text)}. "
            f"fnhooks does not support {protocol}; mount it, or copy the files"
        )
    try:
        driver = fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise ImportError(f"{redacted(text)} needs a driver. {error}") from None
    except ValueError:
        raise ValueError(f"fsspec knows no protocol {protocol!r}, got {redacted(text)}") from None
    # A key that begins with a slash can be written and read, but is never listed.
    if driver.async_impl and re.match(r"/*$|/*[^/]+//+[^/](?!.*\.pt$)", rest.partition("?")[0]):
        raise ValueError(
            f"{name} must have a bucket and then a single slash, got {redacted(text)}; "
            "is a part of it empty?"
        )

    @functools.cache
    def connect(process: int) -> Any:
        return fsspec.url_to_fs(text, skip_instance_cache=True, use_listings_cache=False)[0]

    return Url(text, driver, connect)


class Url:
    """It prints without its secrets. A store's failure is never a missing file."""

    def __init__(self, text: str, driver: Any, connect: Callable[[int], Any]) -> None:
        place, mark, self._query = text.partition("?")
        head, _, rest = place.rpartition("://")
        self._place, self._query = f"{head}://{rest.rstrip('/')}", mark + self._query
        self._driver, self._connect = driver, connect

    @property
    def text(self) -> str:
        """As fsspec takes it, with any secrets."""
        return self._place + self._query

    def __str__(self) -> str:
        return redacted(self._place)

    __repr__ = __str__

    @functools.cached_property
    def identity(self) -> str:
        """What the driver makes of it: `s3a://` is `s3://`, and an account is part of a name."""
        where = dissoc(self._driver._get_kwargs_from_urls(self.text), "password")
        text = repr([sorted(where.items()), self._driver._strip_protocol(self._place)])
        return f"{self._driver.__name__}:{hashlib.sha256(text.encode()).hexdigest()[:16]}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __truediv__(self, name: str) -> Url:
        return Url(posixpath.join(self._place, name) + self._query, self._driver, self._connect)

    @property
    def name(self) -> str:
        return self._place.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> Url:
        return Url(self._place.removesuffix(self.name) + self._query, self._driver, self._connect)

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def resolve(self) -> Url:
        return self

    def is_symlink(self) -> bool:
        return False

    @contextlib.contextmanager
    def _reached(self) -> Iterator[tuple[Any, str]]:
        """The store, and the path within it."""
        try:
            yield self._connect(os.getpid()), self._driver._strip_protocol(self._place)
        except Exception as error:
            if redacted(self.text) != self.text:  # The client may have put a secret in its message.
                words = redacted(str(error), self.text)
                kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
                raise kind(f"the store of {self} failed, with {words}") from None
            if isinstance(error, OSError):
                error.add_note(f"fnhooks: this is from the store of {self}")
                raise
            raise OSError(f"the store of {self} failed, with {error!r}") from error

    def _kind(self) -> str | None:
        try:
            with self._reached() as (store, path):
                return str(store.info(path)["type"])
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def names(self) -> list[str]:
        with self._reached() as (store, path):
            store.invalidate_cache()
            try:
                return [
                    posixpath.basename(name.rstrip("/")) for name in store.ls(path, detail=False)
                ]
            except FileNotFoundError:
                # A missing bucket is no empty folder. Keys for one prefix may not ask about it.
                with contextlib.suppress(PermissionError):
                    if store.async_impl:
                        store.info(path.lstrip("/").partition("/")[0])
                return []

    @contextlib.contextmanager
    def open(self, mode: str, buffering: int = 1 << 25) -> Iterator[BinaryIO]:
        with self._reached() as (store, path):
            file = store.open(path, mode, block_size=buffering)
        with file:
            reader = _Reader(self, file)
            try:
                yield cast(BinaryIO, reader)
            except Exception:
                if reader.failure:  # torch reports it as a `SystemError`.
                    raise reader.failure from None
                raise

    def unlink(self, missing_ok: bool = True) -> None:
        with contextlib.suppress(FileNotFoundError), self._reached() as (store, path):
            store.rm_file(path)

    def rename(self, target: Url) -> None:
        """Of a file, or a folder of files."""
        if not self.is_file():
            for name in self.names():
                (self / name).rename(target / name)
            return self.remove_tree()
        with self._reached() as (store, path), target._reached() as (_, new):
            if not store.async_impl:
                store.makedirs(posixpath.dirname(new), exist_ok=True)
            _move(store, path, new)

    def remove_tree(self) -> None:
        """Remove a folder of files."""
        for name in self.names():
            (self / name).unlink()
        with contextlib.suppress(OSError), self._reached() as (store, path):
            if not store.async_impl:  # A bucket has no folders.
                store.rmdir(path)

    def shares_store(self, other: Url) -> bool:
        """Whether it is in the same bucket, which copies an object whole or not at all."""
        with self._reached() as (store, _):
            return bool(store.async_impl) and self.text.split("/")[:3] == other.text.split("/")[:3]

    def copy_to(self, target: Url) -> None:
        with self._reached() as (store, path), target._reached() as (_, new):
            store.cp_file(path, new)

    def replace(self, write: Callable[[BinaryIO], object]) -> None:
        """Write it whole or not at all."""
        with self._reached() as (store, path):
            # A bucket shows an object only once its upload is complete. Others need a rename.
            first = path
            if not store.async_impl:
                store.makedirs(posixpath.dirname(path), exist_ok=True)
                first = posixpath.join(posixpath.dirname(path), f".{self.name}{TEMPORARY}")
            file = store.open(first, "wb")
            try:
                write(file)
                file.close()
            except BaseException:
                with contextlib.suppress(Exception):
                    file.discard() if first == path else store.rm_file(first)
                with contextlib.suppress(AttributeError):
                    file.closed = True  # Or the garbage collector would complete the upload.
                raise
            if first != path:
                _move(store, first, path)


def _move(store: Any, path: str, new: str) -> None:
    """fsspec's general `mv`, like its `rm`, takes `run[1]` for a pattern, which matches `run1`."""
    import fsspec

    if store.async_impl or type(store).mv is fsspec.AbstractFileSystem.mv:
        store.cp_file(path, new)
        store.rm_file(path)
    else:
        store.mv(path, new)


class _Reader:
    """An open file whose failures are all `OSError`s, whatever the client raises."""

    def __init__(self, url: Url, file: Any) -> None:
        self._url = url
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self.read = functools.partial(self._call, file.read)
        self.readinto = functools.partial(self._call, file.readinto)
        self.failure: OSError | None = None

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with self._url._reached():
                return method(*arguments)
        except OSError as error:
            self.failure = error
            raise

"""`Url`: a file or folder in a store that fsspec reaches, with the part of `Path` that we need.

fsspec has two kinds of store. In a bucket, such as S3 or GCS, there are no folders, and an object
appears only once it is complete. Any other store behaves like a file system, where folders must be
made, and a file is written under a temporary name and then renamed.

A URL may hold a password or a token, so neither a `Url` nor its errors ever print those.

A store has no lock that ends with its process, so a new run cannot wait for an old one. Instead,
each run puts a `Claim` into the folder, numbered one higher than those that it finds:

    .fnhooks-owner-000000002-3fa85f6457174562

The claim whose name sorts last owns the folder, and a run checks that before each change. The
random end decides between two runs that start at once, so the store needs no conditional writes.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

import attrs
from toolz import dissoc

from fnhooks.engine.messages import redacted

TEMPORARY_SUFFIX = ".fnhooks-tmp"  # It ends the name of a file that is still being written.

_CACHE_PREFIXES = re.compile(r"^((simplecache|filecache|blockcache|cached)::)+")
# No bucket, or two slashes after it, as in `bucket//run`. A key that begins with a slash can be
# written and read, but is never listed. So it can name a single `.pt` file, but no folder.
_EMPTY_PART = re.compile(r"/*(\?|$)|/*[^/?]+//+[^/?](?![^?]*\.pt(\?|$))")
_READ_BUFFER_BYTES = 32 * 2**20
_PART_BYTES = 112 * 2**20  # S3 takes 10,000 parts, which makes 1.17 TB.


class TakenOverError(RuntimeError):
    """The folder belongs to a newer run, so this one must not change it."""


@attrs.define
class Guard:
    """What a `Url`, and each that is made from it, asks before it changes the store."""

    check: Callable[[], None] = lambda: None  # It may raise `TakenOverError`.
    is_in_use: bool = False  # Whether `check` is that of a live run.


def parse(name: str, text: str) -> Url:
    """Check a user's URL, and that its driver is installed. `name` is the argument's name.

    Nothing connects yet. Each process does so when it first uses the URL.
    """
    import fsspec

    # A cache would serve a best file that has since been replaced.
    text = _CACHE_PREFIXES.sub("", text)
    protocol, _, address = text.partition("://")
    is_chained = "::" in protocol or re.search(r"::\w+://", address)
    if is_chained or protocol in ("sftp", "ssh"):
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
    if _is_bucket(driver) and _EMPTY_PART.match(address):
        raise ValueError(
            f"{name} must have a bucket and then a single slash, got {redacted(text)}; "
            "is a part of it empty?"
        )

    options = {"skip_instance_cache": True, "use_listings_cache": False}
    if "s3" in driver.protocol:
        options["fixed_upload_size"] = True  # Cloudflare R2 takes only parts of one size.

    @functools.cache
    def connect(process_id: int) -> Any:
        store, _ = fsspec.url_to_fs(text, **options)
        return store

    return Url(text, driver, connect, Guard())


def _is_bucket(store_or_driver: Any) -> bool:
    """fsspec's drivers for object stores are its asynchronous ones."""
    return bool(store_or_driver.async_impl)


class Url:
    """A location in a store. A failure of the store is never mistaken for a missing file.

    `driver` is fsspec's class for the protocol. `connect(process_id)` returns an instance of it,
    the store, which belongs to one process.
    """

    def __init__(self, text: str, driver: Any, connect: Callable[[int], Any], guard: Guard) -> None:
        without_query, question_mark, query = text.partition("?")
        protocol, _, address = without_query.rpartition("://")
        self._without_query = f"{protocol}://{address.rstrip('/')}"
        self._query = question_mark + query
        self._driver = driver
        self._connect = connect
        self.guard = guard

    # Names. None of these reach the store.

    @property
    def text(self) -> str:
        """The URL as fsspec takes it, with any secrets."""
        return self._without_query + self._query

    def __str__(self) -> str:
        return redacted(self._without_query)

    __repr__ = __str__

    @functools.cached_property
    def identity(self) -> str:
        """Text that is equal for two URLs that the driver takes for one place.

        So `s3a://` is the same as `s3://`, and the account matters but the password does not.
        """
        options = dissoc(self._driver._get_kwargs_from_urls(self.text), "password")
        description = repr([sorted(options.items()), self._path_in_store])
        digest = hashlib.sha256(description.encode()).hexdigest()
        return f"{self._driver.__name__}:{digest[:16]}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __truediv__(self, name: str) -> Url:
        return self._in_same_store(posixpath.join(self._without_query, name))

    @property
    def name(self) -> str:
        return self._without_query.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> Url:
        return self._in_same_store(self._without_query.removesuffix(self.name))

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def resolve(self) -> Url:
        return self

    def is_symlink(self) -> bool:
        return False

    def unguarded(self) -> Url:
        return Url(self.text, self._driver, self._connect, Guard())

    def _in_same_store(self, without_query: str) -> Url:
        return Url(without_query + self._query, self._driver, self._connect, self.guard)

    @property
    def _path_in_store(self) -> Any:
        return self._driver._strip_protocol(self._without_query)

    # Reading

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        """Give the block the store, and turn any failure of the store into an `OSError`."""
        try:
            yield self._connect(os.getpid())
        except TakenOverError:
            raise
        except NotImplementedError:
            raise ValueError(
                "a store's driver must be able to list, read, write, copy and remove files, but "
                f"{self._driver.__name__}, the driver of {self}, cannot do all of that"
            ) from None
        except Exception as error:
            has_secrets = redacted(self.text) != self.text
            if has_secrets:  # The client may have put one of them in its message.
                reason = redacted(str(error), self.text)
                error_type = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
                raise error_type(f"the store of {self} failed, with {reason}") from None
            if isinstance(error, OSError):
                error.add_note(f"fnhooks: this is from the store of {self}")
                raise
            raise OSError(f"the store of {self} failed, with {error!r}") from error

    def exists(self) -> bool:
        return self._file_type() is not None

    def is_file(self) -> bool:
        return self._file_type() == "file"

    def _file_type(self) -> str | None:
        try:
            with self._connected() as store:
                return str(store.info(self._path_in_store)["type"])
        except FileNotFoundError:
            return None

    def names(self) -> list[str]:
        """The names of what is in this folder now. A folder that does not exist is empty."""
        with self._connected() as store:
            store.invalidate_cache()
            try:
                paths = store.ls(self._path_in_store, detail=False)
            except FileNotFoundError:
                if _is_bucket(store):  # A missing bucket is an error, and not an empty folder.
                    _check_bucket_exists(store, self._path_in_store)
                return []
            return [posixpath.basename(path.rstrip("/")) for path in paths]

    def folder_names(self) -> list[str]:
        """The names of the folders in this folder, without links."""
        try:
            with self._connected() as store:
                entries = store.ls(self._path_in_store, detail=True)
        except FileNotFoundError:
            return []
        names = []
        for entry in entries:
            path = entry["name"].strip("/")
            is_self = path == self._path_in_store.strip("/")  # A bucket may list a folder's marker.
            if entry["type"] == "directory" and not is_self and not entry.get("islink"):
                names.append(posixpath.basename(path))
        return names

    @contextlib.contextmanager
    def open(self, mode: str, buffering: int = _READ_BUFFER_BYTES) -> Iterator[BinaryIO]:
        """Open this file for reading. To write, use `replace`."""
        with self._connected() as store:
            file = store.open(self._path_in_store, mode, block_size=buffering)
        with file:
            yield cast(BinaryIO, _Reader(self, file))

    # Writing

    def replace(self, write: Callable[[BinaryIO], object]) -> None:
        """Write this file with `write(file)`, whole or not at all."""

        def write_and_check(file: BinaryIO) -> None:
            write(file)
            self.guard.check()  # As late as can be, since an upload may take minutes.

        with self._connected() as store:
            path = self._path_in_store
            if _is_bucket(store):
                _write_or_discard(store, path, write_and_check, block_size=_PART_BYTES)
                return
            folder = posixpath.dirname(path)
            store.makedirs(folder, exist_ok=True)
            temporary = posixpath.join(folder, f".{self.name}{TEMPORARY_SUFFIX}")
            _write_or_discard(store, temporary, write_and_check)
            _move(store, temporary, path)

    def is_in_same_bucket(self, other: Url) -> bool:
        """Whether `copy_to` may be used. A bucket copies an object whole or not at all."""
        protocol_and_bucket = self.text.split("/")[:3]
        with self._connected() as store:
            return _is_bucket(store) and other.text.split("/")[:3] == protocol_and_bucket

    def copy_to(self, target: Url) -> None:
        target.guard.check()
        # Entering the target too keeps its secrets out of any error.
        with self._connected() as store, target._connected():
            store.cp_file(self._path_in_store, target._path_in_store, block=_PART_BYTES)

    def rename(self, target: Url) -> None:
        """Rename a file, or a folder of files."""
        if not self.is_file():
            for name in self.names():
                (self / name).rename(target / name)
            self.remove_tree()
            return
        self.guard.check()
        with self._connected() as store, target._connected():
            if not _is_bucket(store):
                store.makedirs(posixpath.dirname(target._path_in_store), exist_ok=True)
            _move(store, self._path_in_store, target._path_in_store)

    def unlink(self, missing_ok: bool = True) -> None:
        """Remove this file. A missing file is never an error, whatever `missing_ok` says."""
        self.guard.check()
        with contextlib.suppress(FileNotFoundError), self._connected() as store:
            store.rm_file(self._path_in_store)

    def remove_tree(self) -> None:
        """Remove a folder of files."""
        self.guard.check()
        for name in self.names():
            (self.unguarded() / name).unlink()
        with contextlib.suppress(OSError), self._connected() as store:
            if not _is_bucket(store):
                store.rmdir(self._path_in_store)


def _check_bucket_exists(store: Any, path: str) -> None:
    bucket = path.lstrip("/").partition("/")[0]
    # Credentials that are limited to one prefix may not ask about the bucket.
    with contextlib.suppress(PermissionError):
        store.info(bucket)


def _write_or_discard(
    store: Any, path: str, write: Callable[[BinaryIO], object], **options: Any
) -> None:
    file = store.open(path, "wb", **options)
    try:
        write(file)
        file.close()
    except BaseException:
        with contextlib.suppress(Exception):
            if _is_bucket(store):
                file.discard()
            else:
                store.rm_file(path)
        with contextlib.suppress(AttributeError):
            file.closed = True  # Or the garbage collector would complete the upload.
        raise


def _move(store: Any, source: str, target: str) -> None:
    import fsspec

    # fsspec's general `mv`, like its `rm`, takes `run[1]` for a pattern, which matches `run1`.
    has_general_mv = type(store).mv is fsspec.AbstractFileSystem.mv
    if _is_bucket(store) or has_general_mv:
        store.cp_file(source, target, block=_PART_BYTES)
        store.rm_file(source)
    else:
        store.mv(source, target)


class _Reader:
    """An open file whose failed reads all raise `OSError`, whatever the client raises."""

    def __init__(self, url: Url, file: Any) -> None:
        self._url = url
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self.seekable = file.seekable

    def read(self, size: int = -1) -> Any:
        with self._url._connected():
            return self._file.read(size)

    def readinto(self, buffer: Any) -> Any:
        with self._url._connected():
            return self._file.readinto(buffer)


# One writer for a folder

_CLAIM_NAME = re.compile(r"\.fnhooks-owner-(?P<number>\d{9})-[0-9a-f]+")


class Claim(contextlib.AbstractContextManager["Claim"]):
    """One run's claim to one folder, for the length of a `with` block."""

    def __init__(self, folder: Url) -> None:
        self._folder = folder.unguarded()
        self._guards: list[Guard] = []
        number = max(self._claims().values(), default=0) + 1
        self._file = self._folder / f".fnhooks-owner-{number:09d}-{os.urandom(8).hex()}"

    def __enter__(self) -> Claim:
        # The rename copies and removes, so a driver that cannot do either is found now.
        draft = self._folder / f"{self._file.name}{TEMPORARY_SUFFIX}"
        draft.replace(lambda file: file.write(b"0"))
        draft.rename(self._file)
        if self._file.name not in self._claims():
            self._file.unlink()
            raise ValueError(
                f"folder must list what is written to it, but {self._folder} does not: a file that "
                "was written there is missing from its listing, so a resume could not find the "
                "checkpoints"
            )
        return self

    def __exit__(self, *_: object) -> None:
        for guard in self._guards:
            guard.is_in_use = False
        with contextlib.suppress(OSError):  # A claim that stays is in no later run's way.
            if self._file.name == max(self._claims(), default=None):
                for guard in self._guards:
                    guard.check = lambda: None
            self._file.unlink()

    def protect(self, folder: Any) -> None:
        """Check this claim before each change through this `Url`, or one that is made from it."""
        guard = folder.guard
        if guard.is_in_use and guard.check != self._check:  # Two runs have the same hook.
            raise RuntimeError(f"another live run of this process is using {folder}; stop it first")
        guard.check = self._check
        guard.is_in_use = True
        self._guards.append(guard)

    def _check(self) -> None:
        names = sorted(self._claims())
        if names[-1:] != [self._file.name]:
            raise TakenOverError(
                f"a newer run has taken {self._folder} over, or {self._file.name} was deleted "
                "there, so this run stops. Give each live run a folder of its own"
            )
        # Only now, so that a run that is refused at its start leaves the older one its folder.
        for name in names[:-1]:
            (self._folder / name).unlink()

    def _claims(self) -> dict[str, int]:
        """The number of each claim in the folder. This raises if the store is out of reach."""
        matches = map(_CLAIM_NAME.fullmatch, self._folder.names())
        return {match[0]: int(match["number"]) for match in matches if match}

"""What the library's messages are made with: warnings, notes on exceptions, and names of values.

Messages end up in logs and terminals, so each passes through `scrubbed`, which hides secrets, and
`printable`. A config is stored and published, so it passes through `masked`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import re
import reprlib
import sys
import traceback
import warnings
from collections.abc import Iterable
from pathlib import PurePath
from types import FrameType
from typing import Any

import attrs

from fnhooks.engine import ranks

logger = logging.getLogger("fnhooks")

_LIBRARIES = ("fnhooks", "torch", "contextlib")  # A warning points at the code that called them.

MASK = "***"
_MIN_SECRET_LENGTH = 6  # A shorter one is not looked for in other text, where it would match words.
_MAX_DESCRIPTION_LENGTH = 240

known_secrets: set[str] = set()  # What has been masked in this process.

# These two are searched for in a name in snake case.
_SECRET_NAME = re.compile(
    r"pass_?(word|wd|phrase)|(secret|credential)s?(_|$)|authorization|(^|_)(auth|pass|pwd)$"
    r"|token(_\d+|_value|_str)?$|(^|_)(access|api|auth|bearer|github|hf|hub|refresh)_tokens?(_|$)"
    r"|(access|account|api|app|auth|client|encryption|license|master|private|secret|signing|ssh"
    r"|subscription|anthropic|aws|comet|hf|openai|wandb)_?keys?(_|\d|$)"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)(audio|blank|bos|boi|class|cls|delimiter|end|eoi|eod|eos|eot|image|initializer|mask|pad"
    r"|padding|per|placeholder|prefix|sep|special|start|stop|suffix|unk|unknown|video"
    r"|first|last|next|label|pool|query|target)_token$"
    r"|(^|_)(backward|band|first|forward|high|low|multi|one|second|single|two)_pass$"
    r"|_(dir|env|file|name|path|type|var)$"
)
# Under such a name, text is a secret if it looks like one: `sort_key="length"` does not.
_DOUBTFUL_NAME = re.compile(r"(?i:(^|[\W_])(key|token)s?($|[\W_]))|[a-z]Key$")
_CREDENTIAL = re.compile(r"(?=.*\d[a-zA-Z])(?=.*[a-zA-Z0-9]{16})[\w+=-]{20,}")
_SPECIAL_TOKEN = re.compile(r"<[^<>]*>|\[[A-Z_]+\]")  # A tokenizer's, such as <think> or [CLS].
# A name that a value follows: `--token T`, `'--token', 'T'`, `token=T` or `'token': 'T'`.
_NAME_BEFORE_VALUE = re.compile(
    r"(?<![\w-])(?:(--[\w-]+)(?:['\"], | +(?!--))|([\w-]+)(?:=|['\"]: ?(?=['\"]))"
    r"|((?i:authorization|[\w-]+-(?:key|token))): (?:(?:Bearer|Basic|[Tt]oken) )?)"
)
_VALUE = re.compile(r"\\?(['\"])(?P<quoted>(?:\\.|.)*?)\\?\1|[^\s'\"]*[^\s'\",)]")
_URL_IN_TEXT = re.compile(r"\b[a-z][a-z0-9+.-]{1,20}://?\S*[^\s'\",)\]]")
_URL = re.compile(
    r"[\w+.:-]{2,}://?"  # The scheme. `Path` may have dropped one slash.
    r"(?:(?P<credentials>[^/?]*|[^/?]*:.*)@)?"  # A password may hold any character.
    r"[^?]*"
    r"(?:\?(?P<query>.*))?"
)
# In the URLs of Azure and Oracle, the word before the "@" is a container and not a secret.
_URL_WITH_CONTAINER = re.compile(r"(abfss?|az|oci|wasbs?)://[\w-]+@[^@]*$")

_short_repr = reprlib.Repr()
# A secret that is cut in two would not be recognized, so text is only clipped once it is scrubbed.
_short_repr.maxstring = sys.maxsize
_short_repr.maxother = sys.maxsize


def warn(message: str, category: type[Warning] = UserWarning, *, any_rank: bool = False) -> None:
    """Warn at the user's line, on rank 0. Pass `any_rank` for what rank 0 may not know."""
    if ranks.is_main():
        prefix = "fnhooks:"
    elif any_rank:
        prefix = f"fnhooks: on rank {ranks.world().rank},"
    else:
        return
    level = 1
    frame = sys._getframe()
    while frame.f_back and _package_of(frame) in _LIBRARIES:
        frame = frame.f_back
        level += 1
    warnings.warn(f"{prefix} {_shown(message)}", category, stacklevel=level)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _shown(message: str) -> str:
    return "\n".join(map(printable, scrubbed(message).split("\n")))


def _scrub_log_record(record: logging.LogRecord) -> bool:
    record.msg = _shown(record.getMessage())
    record.args = ()
    return True


logger.addFilter(_scrub_log_record)


def scrub_error(error: BaseException) -> None:
    """Scrub the text of an error that the library has raised. A user's own error is left alone."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = frames and _package_of(frames[-1]) == "fnhooks"
    if is_ours:
        with contextlib.suppress(AttributeError):  # It may be frozen.
            error.args = tuple(_shown(arg) if type(arg) is str else arg for arg in error.args)


def add_note(error: BaseException, name: object, step: int) -> None:
    """Note on an exception where it was raised. Only the first, innermost call adds its note."""
    notes = getattr(error, "__notes__", ())
    if any(note.startswith("fnhooks: raised") for note in notes):
        return
    scrub_error(error)
    with contextlib.suppress(AttributeError):  # A frozen exception cannot take a note.
        error.add_note(_shown(f"fnhooks: raised in {name} at step {step}"))


def describe(value: Any) -> str:
    """A short name for messages and reprs, with no memory address and no listing of layers."""
    if inspect.isfunction(value) and _is_ours(inspect.unwrap(value)):
        return repr(inspect.unwrap(value))  # A user's wrapper reads as the hook that it wraps.
    if inspect.isroutine(value):
        return str(value.__name__)
    if isinstance(value, functools.partial):
        return describe(value.func)
    if _is_ours(value):
        return scrubbed(repr(value))
    if isinstance(value, str | PurePath):
        without_secrets = redacted(str(value))
        if without_secrets != str(value):
            return scrubbed(repr(without_secrets))
    text = _short_repr.repr(value)
    if " at 0x" in text or "\n" in text:
        return f"<{type(value).__name__}>"
    return clipped(_shown(text), _MAX_DESCRIPTION_LENGTH)


def _is_ours(value: Any) -> bool:
    """Whether it is a hook, a trigger or another value of ours, whose repr is short."""
    return type(value).__module__.startswith("fnhooks.") and attrs.has(type(value))


def clipped(text: str, width: int) -> str:
    """Shorten `text` to at most `width` characters. Three dots show that it was cut."""
    if len(text) <= width:
        return text
    return text[: width - 3] + "..."


def printable(text: str) -> str:
    """A control character could steer the terminal, so it is shown as its escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@functools.lru_cache(maxsize=4096)  # A sweep has the same keys in each of its runs.
def names_a_secret(name: str) -> bool:
    """Whether a key or an option is one for a token, a password, a secret or an API key.

    >>> [names_a_secret(name) for name in ("hfToken", "--api-key", "eos_token", "sort_key")]
    [True, True, False, False]
    """
    snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower()
    return bool(_SECRET_NAME.search(snake_case)) and not _HARMLESS_NAME.search(snake_case)


def scrubbed(text: str, secrets: Iterable[str] = known_secrets) -> str:
    """Hide the `secrets`, the passwords and queries of URLs, and what follows a secret's name.

    >>> scrubbed("upload --token abc --to s3://me:pw@bucket --max-tokens 5")
    'upload --token *** --to s3://***@bucket --max-tokens 5'
    """
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) < _MIN_SECRET_LENGTH:
            continue
        if secret.isalpha():  # The password "resnet" must leave "resnet50" alone.
            text = re.sub(rf"(?<![^\W_]){secret}(?![^\W_])", MASK, text)
        else:
            text = text.replace(secret, MASK).replace(repr(secret)[1:-1], MASK)
    text = _URL_IN_TEXT.sub(lambda url: redacted(url[0]), text)
    for name in reversed(list(_NAME_BEFORE_VALUE.finditer(text))):
        value = names_a_secret(name[1] or name[2] or name[3]) and _VALUE.match(text, name.end())
        if value and value[0] not in ("None", "True", "False"):
            start, end = value.span("quoted" if value[1] else 0)
            text = text[:start] + MASK + text[end:]
    return text


def masked(value: Any, secrets: Iterable[str] = ()) -> Any:
    """A JSON value without the text under its secret keys, there or anywhere else in it.

    That text and the `secrets` are hidden in all later messages too.

    >>> masked({"hub": {"token": "abcdefgh"}, "header": "Bearer abcdefgh", "max_tokens": 5})
    {'hub': {'token': '***'}, 'header': 'Bearer ***', 'max_tokens': 5}
    """
    found = set(secrets)

    def visit(item: Any, key: str) -> Any:  # `key` is the secret key above the item, if any.
        if isinstance(item, dict):
            return {
                scrubbed(name, ()): visit(child, name if _holds_a_secret(name, child) else key)
                for name, child in item.items()
            }
        if isinstance(item, list):
            previous = ["", *item]
            options = [word if _is_secret_option(word) else key for word in previous]
            return list(map(visit, item, options))
        is_text = isinstance(item, str) and item and not _SPECIAL_TOKEN.fullmatch(item)
        is_pin = type(item) is int and "passw" in key.lower()
        if key and (is_text or is_pin):
            found.add(str(item))
            return MASK
        return scrubbed(item, found) if isinstance(item, str) else item

    visit(value, "")  # This finds the secrets, of which a copy may come before its key.
    known_secrets.update(found)
    return visit(value, "")


def _holds_a_secret(name: str, value: Any) -> bool:
    if isinstance(value, str) and _DOUBTFUL_NAME.search(name) and _CREDENTIAL.fullmatch(value):
        return True
    return names_a_secret(name)


def _is_secret_option(word: Any) -> bool:
    is_option = isinstance(word, str) and re.fullmatch(r"--[\w-]+", word)
    return bool(is_option) and names_a_secret(word)


def redacted(text: str, url: str | None = None) -> str:
    """Hide the credentials and the query of the URL `text`.

    With `url`, `text` may be any text, such as a client's error, and that URL's secrets are hidden
    wherever they occur in it.

    >>> redacted("s3://me:hunter22@bucket/run?token=abc")
    's3://***@bucket/run?***'
    >>> redacted("bad password hunter22", url="s3://me:hunter22@bucket/run")
    'bad password ***'
    """
    if url is None:
        for secret in _secrets_in(text):
            text = text.replace(f"/{secret}@", "/***@")
            text = text.replace(f"?{secret}", "?***")
        return text
    secrets = _secrets_in(url)
    # The text may quote a password or a token on its own. Short words would match ordinary ones.
    words = [word for secret in secrets for word in re.split(r"[:&=]", secret) if len(word) > 5]
    for secret in secrets + words:
        text = text.replace(secret, "***")
    return text


def _secrets_in(url: str) -> list[str]:
    match = _URL.match(url)
    if match is None:
        return []
    secrets = [part for part in match.group("credentials", "query") if part]
    if _URL_WITH_CONTAINER.match(match[0]):
        return [part for part in secrets if part != match["credentials"]]
    return secrets


class noting:
    """`with noting(name, step):` adds that note to an exception that the block raises."""

    def __init__(self, name: object, step: int) -> None:
        self._name = name
        self._step = step

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Not a `contextmanager`, which cannot pass on an exception that is a frozen dataclass.
        if error is not None:
            add_note(error, self._name, self._step)

"""What the user has asked of the cache, in arguments and in the environment."""

import contextlib
import dataclasses
import math
import os
import re
import urllib.parse

_URL = re.compile(r"[A-Za-z][\w+.-]*(://|::)")
# A user with a password, which may have any character in it; a user alone, who may be a token; and a query.
_PRIVATE = re.compile(r"(?<=://)(?:[^/]*:.*|[^/]*)@|\?.*", re.DOTALL)


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def absolute(location: str) -> str:
    return location if is_url(location) else os.path.abspath(os.path.expanduser(location))


def shown(location: str) -> str:
    """For messages: a URL less its password and its query, which may be a token."""
    return _PRIVATE.sub("", location) if is_url(location) else location


def hidden_in(text: str, url: str) -> str:
    """A driver's message, less each part of the URL that is not shown. It may have taken the URL apart."""
    text = text.replace(url, shown(url))
    parts = {part for it in _PRIVATE.findall(url) for part in re.split("[:@/?&=#]", it) if part}
    parts |= {change(it) for it in parts for change in (urllib.parse.quote, urllib.parse.unquote)}
    for part in sorted(parts, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(part)}(?![^\W_])", "...", text)
    return text


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def _number(variable: str, default: int) -> float:
    text = os.environ.get(variable) or str(default)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"{variable} must be a number above 0, not {text!r}")


def most_bytes() -> int:
    return int(_number("TRIPGUARD_CACHE_MB", 2048) * 2**20)


def seconds_for_a_store() -> float:
    return _number("TRIPGUARD_CACHE_TIMEOUT", 10)


def seconds_for_a_compile() -> float:
    return _number("TRIPGUARD_CACHE_WAIT", 300)  # half of the time that NCCL gives a collective


def key() -> bytes | None:
    """A secret that is mounted as a file often ends with a newline, which is no part of it."""
    return os.fsencode(os.environ.get("TRIPGUARD_CACHE_KEY", "").strip()) or None


def require_usable(url: str) -> None:
    """Raises ValueError unless there is a key, and a driver for the URL. It does not reach the store."""
    if key() is None:
        raise ValueError(
            f"the remote cache {shown(url)} needs a key, since its entries are code that will run: set "
            "TRIPGUARD_CACHE_KEY to one secret wherever it is written or read"
        )
    try:
        import fsspec

        for link in filter(is_url, url.split("::")):
            fsspec.get_filesystem_class(link.partition("://")[0])
    except (ImportError, ValueError) as error:
        raise ValueError(
            f"the remote cache {shown(url)} cannot be opened: {hidden_in(str(error), url)}"
        ) from None


@dataclasses.dataclass(frozen=True)
class Options:
    location: str
    """An absolute path, or a URL."""
    is_read_only: bool = False
    is_frozen: bool = False

    @classmethod
    def of(cls, cache: object, read_only: bool, frozen: bool) -> "Options | None":
        """None if there is to be no cache. Raises TypeError or ValueError."""
        if cache is not None and not isinstance(cache, str | os.PathLike):
            raise TypeError(f"cache must be the path of a folder or a URL, not {cache!r}")
        location = os.environ.get("TRIPGUARD_CACHE", "") if cache is None else os.fsdecode(cache)
        if cache is not None and not location:
            raise ValueError("cache must be the path of a folder or a URL, and is empty")
        frozen = frozen or is_set("TRIPGUARD_CACHE_FROZEN")
        if frozen and not location:
            raise ValueError("a frozen job needs a cache: give one with --cache, cache= or TRIPGUARD_CACHE")
        if is_url(location):
            require_usable(location)
        read_only = read_only or frozen or is_set("TRIPGUARD_CACHE_READ_ONLY")
        return cls(absolute(location), read_only, frozen) if location else None

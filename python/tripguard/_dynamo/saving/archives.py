"""The bytes of a saved file: a zip archive, sealed with a digest and, if there is a key, a signature.

Parts that many entries may have in common are *blobs*. Each is a file of its own, named by the digest of its
content. The archive's manifest lists those digests, so its signature vouches for the blobs too.
"""

import hashlib
import hmac
import io
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

FORMAT = 2
_MANIFEST = "tripguard.json"
_DIGITS = 64
_UNSIGNED = b"-" * _DIGITS


class DamagedError(Exception):
    """A file is not what its name says."""


class UnsafeError(OSError):
    """Someone else may have written the file, and so could have us run their code."""


class Blob(bytes):
    """A part that is stored once, however many entries have it."""

    @property
    def name(self) -> str:
        return hashlib.sha256(self).hexdigest()


class Parts(Mapping[str, bytes]):
    """The parts of a saved entry. Looking up a blob reads it, which may raise DamagedError."""

    def __init__(self, inline: dict[str, bytes], blobs: dict[str, str], read: Callable[[str], bytes]) -> None:
        self.inline, self._blobs, self._read = inline, blobs, read

    def __getitem__(self, name: str) -> bytes:
        return self._read(self._blobs[name]) if name in self._blobs else self.inline[name]

    def __contains__(self, name: object) -> bool:
        return name in self.inline or name in self._blobs

    def __iter__(self) -> Iterator[str]:
        return iter((*self.inline, *self._blobs))

    def __len__(self) -> int:
        return len(self.inline) + len(self._blobs)


class Archive(NamedTuple):
    manifest: dict[str, Any]
    parts: Mapping[str, bytes]

    @property
    def blobs(self) -> dict[str, int]:
        """The size of each blob, by its name."""
        return dict(self.manifest["blobs"].values())


def _signature(key: bytes, digest: bytes) -> bytes:
    return hmac.new(key, b"tripguard " + digest, "sha256").hexdigest().encode()


def _sealed(body: bytes, key: bytes | None) -> bytes:
    digest = hashlib.sha256(body).hexdigest().encode()
    return body + digest + (_signature(key, digest) if key else _UNSIGNED)


def signed(data: bytes, key: bytes | None) -> bytes:
    """The same file, under this key."""
    return _sealed(data[: -2 * _DIGITS], key)


def named_for(stem: str, key: bytes | None) -> str:
    """Each key has a file of its own, so that a job with the wrong one spoils nothing for the others."""
    return f"{stem}-{_signature(key, b'index').decode()[:8] if key else '0' * 8}"


def pack(archive: Archive, key: bytes | None) -> tuple[bytes, dict[str, bytes]]:
    """The file, and its new blobs by their names. Those that the manifest lists already stay listed."""
    listed, blobs = dict(archive.manifest.get("blobs", {})), {}
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as zipped:
        for name, data in archive.parts.items():
            if isinstance(data, Blob):
                digest = data.name
                blobs[digest], listed[name] = bytes(data), (digest, len(data))
            else:
                listed.pop(name, None)
                zipped.writestr(name, data)
        zipped.writestr(_MANIFEST, json.dumps({"format": FORMAT, **archive.manifest, "blobs": listed}))
        zipped.comment = bytes(2 * _DIGITS)  # the end of the file, where the seal goes
    return signed(stream.getvalue(), key), blobs


def is_signed(data: bytes, key: bytes | None) -> bool:
    """Whether the key vouches for the file. Raises DamagedError, or UnsafeError under another key."""
    digest, signature = data[-2 * _DIGITS : -_DIGITS], data[-_DIGITS:]
    if hashlib.sha256(data[: -2 * _DIGITS]).hexdigest().encode() != digest:
        raise DamagedError("it is damaged, or was not written by this release of Tripguard")
    if key is None or signature == _UNSIGNED:
        return False
    if not hmac.compare_digest(signature, _signature(key, digest)):
        raise UnsafeError("its signature does not match TRIPGUARD_CACHE_KEY")
    return True


def unpack(data: bytes, read_blob: Callable[[str], bytes]) -> Archive:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        manifest = json.loads(parts.pop(_MANIFEST))
        version, blobs = manifest["format"], {name: it for name, (it, _) in manifest["blobs"].items()}
    except Exception as error:  # zipfile raises all sorts on damaged input
        raise DamagedError(f"it is damaged or was not written by Tripguard ({error})") from error
    if version != FORMAT:
        raise DamagedError(f"it has format {version!r}, and this Tripguard reads format {FORMAT}")
    return Archive(manifest, Parts(parts, blobs, read_blob))


def checked_blob(name: str, data: bytes | None) -> bytes:
    name = name.removeprefix("blobs/")
    if data is None or hashlib.sha256(data).hexdigest() != name:
        raise DamagedError(f"its part {name[:16]} is {'missing' if data is None else 'damaged'}")
    return data

"""Translates failures of file systems and object stores.

Their messages quote paths, which hold partition values, and rows and credentials. So only known phrases are kept.
"""

from __future__ import annotations

import errno
import os
import re

from offsets.errors import BatchError, OffsetsError, UnavailableError

_TRANSIENT_ERRNOS = {
    errno.EAGAIN,
    errno.ECONNABORTED,
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EPIPE,
    errno.ESTALE,
    errno.ETIMEDOUT,
}
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
# As object_store, requests and Hadoop report a status.
_HTTP_STATUS = re.compile(r"(?:status(?: code)?:?|HTTP response: code=) ?(\d{3})\b|\b(\d{3}) (?:Client|Server) Error")
# delta-rs splits a message at its colons, and starts each further line with a coloured arrow.
_LINE_WRAP = re.compile(r"\n\s*\S*↳\S*\s*")
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")
_PERMANENT_PHRASES = re.compile(
    r"invalid peer certificate|SSLError|SSLHandshakeException|AccessControlException|QuotaExceededException"
    r"|ExpiredToken|Permission denied|URL scheme is not allowed|BadScheme|builder error"
    r"|(?:[Uu]nsupported|Unknown) (?:table|writer|reader) features?|append-only|failed validation check"
)
_TRANSIENT_PHRASES = re.compile(
    r"error sending request|error decoding response body|request or response body error|timed out|[Cc]onnection refused"
    r"|[Cc]onnection reset|\b(?:Connection|ChunkedEncoding)Error|\b(?:Connect|Read)Timeout"
    r"|\b(?:Connect|Socket|SocketTimeout|NoRouteToHost|UnknownHost|EOF|Standby|SafeMode|Retriable)Exception"
    r"|in safe mode|in state standby|could only be (?:written|replicated) to|All datanodes|Failed to find datanode"
    r"|No live nodes|Unable to close file|NameNode still not started|Namenode is in startup mode"
)


def _classify_error(error: Exception) -> tuple[str, bool]:
    """A description with no values, and whether the failure is transient."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno), error.errno in _TRANSIENT_ERRNOS
    text = f"{type(error).__name__}: {_LINE_WRAP.sub(' ', str(error))}"
    if phrase := _PERMANENT_PHRASES.search(text):
        return phrase[0], False
    if status := _HTTP_STATUS.search(text):
        code = int(status[1] or status[2])
        return f"HTTP status {code}", code in _TRANSIENT_STATUSES
    if phrase := _TRANSIENT_PHRASES.search(text):
        return phrase[0], True
    if number := _RUST_ERRNO.search(text):
        return os.strerror(int(number[1])), int(number[1]) in _TRANSIENT_ERRNOS
    java_class = re.search(r"^: ([\w.]+Exception)", text, re.MULTILINE)
    return java_class[1] if java_class else type(error).__name__, False


def translate_storage_error(error: Exception, destination: str, advice: str) -> OffsetsError:
    """`UnavailableError` if a retry can succeed, and otherwise `BatchError` with `advice`."""
    cause, is_transient = _classify_error(error)
    if is_transient:
        return UnavailableError(f"The storage of {destination} is unavailable: {cause}. Check that it is up.")
    return BatchError(f"Could not write {destination}: {cause}. No position moved. {advice}")

"""Takes apart and puts together paths and URLs, without touching what they name."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"(?:\w+::)*[a-zA-Z][\w+.-]*://")
_LOGIN = re.compile(r"(?<=://)([^/:]*:)?[^/]*@")
_QUERY = re.compile(r"\?.*", re.DOTALL)
_PUBLIC_OPTIONS = re.compile(r"endpoint|region|host|protocol")
_HUB_PAGE = re.compile(
    r"(?:https?://(?:www\.)?(?:huggingface|hf)\.co)/datasets/(?P<repo>[^/?#]+/[^/?#]+)"
    r"(?:/(?:tree|blob|resolve|raw)/(?P<revision>[^/?#]+)(?P<path>[^?#]*)|/[^?#]*)?(?:[?#].*)?"
)
#: The endpoint, repository, revision and path in the address of a file on any Hub.
HUB_FILE = re.compile(r"(https?://[^?]+?)/datasets/([^/?]+/[^/?]+)/resolve/([^/?]+)(?:/([^?]*))?")
_HUB_REF = re.compile(r"^(hf://datasets/[^/]+/[^/]+@)refs/(pr|convert)/")


def local_path(url: str) -> Path | None:
    """The path that a URL names, if it is on this machine."""
    if not url.startswith("file://"):
        return None if _SCHEME.match(url) else Path(url)
    path = url.removeprefix("file://")  # `Path.as_uri` quotes it, and fsspec does not.
    return Path(path if "%" not in path or Path(path).exists() else unquote(path))


def is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def split(url: str) -> tuple[str, str]:
    """The part that names are added to, and what follows it: a query, or an outer fsspec URL."""
    after = r"\?" if is_web(url) else "::"
    scheme = _SCHEME.match(url)
    found = scheme and re.compile(after).search(url, scheme.end())
    return (url[: found.start()], url[found.start() :]) if found else (url, "")


def normalised(url: str) -> str:
    """One spelling for each place. The address of a dataset's web page becomes its `hf://` URL."""
    if page := _HUB_PAGE.fullmatch(url):
        revision = f"@{page['revision']}" if page["revision"] else ""
        url = f"hf://datasets/{page['repo']}{revision}{unquote(page['path'] or '')}"
    if url.startswith("file://"):
        url = str(local_path(url))
    if local_path(url):
        url = url.replace(os.sep, "/")  # Windows takes either, and names are split at "/".
    url = _HUB_REF.sub(r"\1refs%2F\2%2F", url)
    path, rest = split(url.partition("#")[0] if is_web(url) else url)
    return (path if path == "/" or path.endswith("://") else path.rstrip("/")) + rest


def joined(url: str, relative: str) -> str:
    path, rest = split(url)
    return f"{path.removesuffix('/')}/{quote(relative) if is_web(url) else relative}{rest}"


def base_name(url: str) -> str:
    name = split(url)[0].rpartition("/")[2]
    return unquote(name) if is_web(url) else name


def without_secrets(url: str) -> str:
    """The URL as errors and metadata may show it."""
    if local_path(url):
        return url
    # Outside HTTP, what comes before "@" without a password is an account's or container's name.
    url = _LOGIN.sub(lambda at: f"{at[1] or ''}***@" if at[1] or is_web(url) else at[0], url)
    return _QUERY.sub("?***", url) if is_web(url) or "=" in url.partition("?")[2] else url


def describe(error: BaseException, url: str, options: Mapping[str, Any]) -> str:
    """A client's error, which may quote the URL, one that it was redirected to, or the options."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    text = re.sub(r"\w+://[^\s'\"]+", lambda found: without_secrets(found[0]), text)
    login = _LOGIN.search(url)
    secrets = [*_secrets(options), url.partition("?")[2]]
    secrets += [login[0][len(login[1] or "") : -1]] if login else []
    for secret in sorted((secret.strip() for secret in secrets), key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text[:400]


def _secrets(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if not _PUBLIC_OPTIONS.search(str(key))]
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item)

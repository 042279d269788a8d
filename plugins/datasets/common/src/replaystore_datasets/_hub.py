"""Files on the Hugging Face Hub.

huggingface_hub supplies the endpoint, the token and the client, with its proxies and offline mode.
The requests are made here, because its own downloads can neither be stopped nor outlive a process.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urljoin

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

import replaystore as rs
from replaystore_datasets._reading import reading, refuse_stand_in
from replaystore_datasets._replies import TIMEOUT, Reply, request_headers
from replaystore_datasets._retries import retrying
from replaystore_datasets._store import Body, Store, Wanted
from replaystore_datasets._urls import HUB_FILE, joined, without_secrets

_URL = re.compile(r"hf://datasets/([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?(?:/(.*))?", re.DOTALL)
_NEXT = re.compile(r'<([^>]*)>\s*;\s*rel="?next')
_SIGN_IN = "run `hf auth login` or pass storage_options={'token': ...}"
_REDIRECTS = 10


class HubStore(Store):
    """An `hf://` URL, or a file's address at some endpoint. An owner's folders are its datasets."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        endpoint = options.get("endpoint")
        if found := HUB_FILE.fullmatch(url):
            endpoint, self._repo, revision, path = found.groups("")
            self._path = unquote(path)
        elif found := _URL.fullmatch(url):
            self._repo, revision, self._path = found.groups("")
        else:
            form = "hf://datasets/owner/name[@revision][/path]"
            raise rs.ConfigError(f"{self.shown} names no dataset on the Hub. Write {form}.")
        self._revision = quote(unquote(revision) or "main", safe="")
        self._endpoint = str(endpoint or constants.ENDPOINT).rstrip("/")
        self._address = f"{self._endpoint}/datasets/{self._repo}/resolve/{self._revision}"
        self._address += f"/{quote(self._path)}" if self._path else ""
        if endpoint and url.startswith("hf://"):
            self.url = self._address  # So that a file's URL alone leads to the same server.
            self.shown += f" at {without_secrets(self._endpoint)}"
        # The saved token is not for mirrors, unless `token=True` says so.
        token = options.get("token")
        if token is None and self._endpoint != constants.ENDPOINT:
            token = False
        with self.translating():
            self._headers = build_hf_headers(token=token, library_name="replaystore")
        self._headers |= options.get("headers") or {}
        self.options = {**options, "sent": self._headers.get("authorization")}

    def may_pass(self, error: Exception) -> bool:
        # By name, as the client's package differs between releases of huggingface_hub.
        kinds = {kind.__name__ for kind in type(error).__mro__}
        passing = {"NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError"}
        return bool(kinds & passing) and "CERTIFICATE" not in str(error)

    @contextmanager
    def _request(self, method: str, url: str, start: int = 0) -> Iterator[Reply]:
        with self.translating():
            client, headers = get_session(), self._headers | request_headers(start)
            request = client.build_request(method, url, headers=headers, timeout=TIMEOUT)
            for _ in range(_REDIRECTS):
                response = client.send(request, stream=True, follow_redirects=False)
                described = method == "HEAD" and "X-Linked-Size" in response.headers
                if method == "HEAD" or response.next_request:
                    response.read()  # Which frees the connection for the next request.
                if described or response.next_request is None:
                    break
                request = response.next_request  # It has no token if it leaves for another host.
        with closing(response):
            status = 200 if described and response.is_redirect else response.status_code
            yield Reply(url, status, response.headers, self.translated(response.iter_bytes()))

    def _check(self, reply: Reply) -> None:
        code = reply.headers.get("X-Error-Code")
        repo = f"{self._repo} at {without_secrets(self._endpoint)}"
        if code == "GatedRepo":
            raise rs.StorageError(
                f"The dataset {repo} is gated. Accept its terms on its web page, then {_SIGN_IN}."
            )
        if code == "RevisionNotFound":
            revision = unquote(self._revision)
            raise rs.DatasetNotFoundError(f"The dataset {repo} has no revision {revision!r}.")
        if reply.status == 401 and "Invalid credentials" in reply.headers.get(
            "X-Error-Message", ""
        ):
            raise rs.StorageError(f"The token for {repo} was refused. To replace it, {_SIGN_IN}.")
        if code == "RepoNotFound" or reply.status == 401:
            raise rs.DatasetNotFoundError(
                f"There is no dataset {repo}. If it is private, {_SIGN_IN}."
            )
        reply.check(self.shown)

    def stat(self) -> rs.DatasetFile | None:
        return retrying(self._stat) if self._path else None

    def _stat(self) -> rs.DatasetFile:
        with self._request("HEAD", self._address) as reply:
            self._check(reply)
        linked = reply.headers.get("X-Linked-Size", "")
        if reply.is_page and not linked:
            with self.open(0) as body:
                refuse_stand_in(next(body.chunks, b""), self.shown)
        size = int(linked) if linked.isdecimal() else reply.body().size
        sha256 = _sha256(reply.headers.get("X-Linked-Etag", "").strip('"'))
        return rs.DatasetFile(url=self.url, size=size, sha256=sha256)

    def listing(self, wanted: Wanted) -> dict[str, rs.DatasetFile]:
        if "/" not in self._repo:
            return self._of_owner(wanted)
        folder = f"/{quote(self._path, safe='')}" if self._path else ""
        entries = self._pages(f"/{self._repo}/tree/{self._revision}{folder}?recursive=true")
        files = {}
        with reading(f"the listing of {self.shown}"):
            for entry in entries:
                name = entry["path"].removeprefix(f"{self._path}/")
                if entry["type"] == "file" and wanted(name):
                    stored = entry.get("lfs") or entry
                    url, sha256 = joined(self.url, name), _sha256(stored.get("oid", ""))
                    files[name] = rs.DatasetFile(url=url, size=stored["size"], sha256=sha256)
        return files

    def _of_owner(self, wanted: Wanted) -> dict[str, rs.DatasetFile]:
        with reading(f"the listing of {self.shown}"):
            repos = [entry["id"] for entry in self._pages(f"?author={quote(self._repo)}")]
        if not repos:
            raise self.absent("dataset under")
        return {
            path: file
            for repo in repos
            for name, file in HubStore(f"hf://datasets/{repo}", self.options).listing(bool).items()
            if wanted(path := f"{repo.partition('/')[2]}/{name}")
        }

    def _pages(self, route: str) -> Iterator[Any]:
        url: str | None = f"{self._endpoint}/api/datasets{route}"
        while url:
            entries, url = retrying(partial(self._page, url))
            yield from entries

    def _page(self, url: str) -> tuple[Any, str | None]:
        with self._request("GET", url) as reply:
            if reply.status == 404 and "X-Error-Code" not in reply.headers:
                raise self.absent("listing of", "The server must answer as the Hub does.")
            if reply.headers.get("X-Error-Code") == "EntryNotFound":
                raise self.absent("file or folder")
            self._check(reply)
            text = b"".join(reply.chunks)
        refuse_stand_in(text, f"The listing of {self.shown}")
        # Only the cursor is taken: a mirror may pass on the address of the server that it copies.
        link = _NEXT.search(reply.headers.get("Link", ""))
        return json.loads(text), link and urljoin(url, f"?{link[1].partition('?')[2]}")

    @contextmanager
    def open(self, start: int) -> Iterator[Body]:
        if not self._path:
            raise self.absent()
        for offset in (start, 0):
            with self._request("GET", self._address, offset) as reply:
                if reply.status != 416 or not offset:
                    self._check(reply)
                    yield reply.body()
                    return


def _sha256(oid: str) -> str | None:
    """Small files have Git's SHA-1 instead, and a gated dataset's hashes are masked."""
    return oid if re.fullmatch("[0-9a-f]{64}", oid) else None

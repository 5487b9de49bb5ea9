"""Xet's storage service, as far as an upload needs it. It puts each file together again from its chunks."""

import struct
import time

import lz4.frame

from tests.hub.routes import API, REVISION, Reply, json_reply, route
from tests.hub.store import Refusal

_BOOKEND = b"\xff" * 32
_RECORD = 48
_WITH_VERIFICATION, _WITH_SHA256 = 1 << 31, 1 << 30


def _hex(digest):
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", digest))


def _ungrouped(data):
    """From four runs that hold every fourth byte."""
    result, start = bytearray(len(data)), 0
    for lane in range(4):
        count = len(range(lane, len(data), 4))
        result[lane::4], start = data[start : start + count], start + count
    return bytes(result)


def _chunks(xorb, first, end):
    position = 0
    for number in range(end):
        size, compression = int.from_bytes(xorb[position + 1 : position + 4], "little"), xorb[position + 4]
        position += 8 + size
        if number >= first:
            data = xorb[position - size : position]
            data = lz4.frame.decompress(data) if compression else data
            yield _ungrouped(data) if compression == 2 else data


def _files(shard):
    """For each file: Xet's hash, the SHA-256 that the client gives, and its runs of chunks."""
    records = (shard[start : start + _RECORD] for start in range(_RECORD, len(shard), _RECORD))
    while (header := next(records))[:32] != _BOOKEND:
        flags, count = struct.unpack_from("<II", header, 32)
        runs = [struct.unpack("<32s8xII", next(records)) for _ in range(count)]
        for _ in range(count if flags & _WITH_VERIFICATION else 0):
            next(records)
        yield _hex(header[:32]), _hex(next(records)[:32]) if flags & _WITH_SHA256 else None, runs


def _repo_of(hub, request):
    if not request.token.startswith("xet:"):
        raise Refusal(401, "No Xet token")
    return hub.repos[request.token.removeprefix("xet:")]


@route("GET", rf"{API}/xet-write-token/{REVISION}")
def xet_token(hub, request, repo, revision):
    request.require_writer()
    hub.require_room()
    access = {"casUrl": hub.storage_url, "accessToken": f"xet:{repo.id}", "exp": int(time.time()) + 3600}
    names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
    return json_reply(access, headers=dict(zip(names, access.values(), strict=True)))


@route("GET", r"/v1/chunks/[\w-]+/\w+")
def xet_chunk(hub, request):
    return Reply(404)


@route("POST", r"/v1/xorb-grants/default/(?P<name>\w+)")
def xet_grant(hub, request, name):
    _repo_of(hub, request)
    if hub.blobs.path(f"xorb-{name}").exists():
        return {}
    url = f"{hub.storage_url}/storage/xorb/{name}?signature={hub.signature}"
    return json_reply({"id": "grant", "method": "PUT", "url": url, "headers": {}}, 201)


@route("PUT", r"/storage/xorb/(?P<name>\w+)")
def xet_xorb(hub, request, name):
    hub.blobs.path(request.stored).replace(hub.blobs.path(f"xorb-{name}"))
    return {}


@route("POST", r"/v1/xorb-commits/default/\w+/grant/grant")
def xet_commit(hub, request):
    _repo_of(hub, request)
    return {"was_inserted": True}


@route("POST", r"/v1/xorbs/default/(?P<name>\w+)")
def xet_direct(hub, request, name):
    """The client's second choice, where it gets no grant or cannot use one."""
    _repo_of(hub, request)
    hub.blobs.path(f"xorb-{name}").write_bytes(request.body)
    request.body = b""
    return {"was_inserted": True}


@route("POST", r"(/v1)?/shards")
def xet_shard(hub, request):
    repo = _repo_of(hub, request)
    for name, claimed, runs in _files(request.body):
        sha256 = hub.blobs.add(
            chunk
            for xorb, first, end in runs
            for chunk in _chunks(hub.blobs.path(f"xorb-{_hex(xorb)}").read_bytes(), first, end)
        )
        # Like the real one, it takes the client's word for the SHA-256.
        hub.blobs.path(sha256).replace(hub.blobs.path(claimed or sha256))
        hub.by_xet_hash[name] = claimed or sha256
        repo.uploaded.add(claimed or sha256)
    return {"result": 1}

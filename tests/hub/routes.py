"""The Hub's endpoints. Each takes the hub and a request, and gives a JSON value or a Reply."""

import base64
import json
import re
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, urlencode

import yaml

from tests.hub.store import Refusal, is_large

ROUTES = []
_REPO = r"(?P<repo>[^/]+/[^/]+)"
API = rf"/api/models/{_REPO}"
REVISION = r"(?P<revision>[^/]+)"
_DATE = "2026-01-01T00:00:00.000Z"


@dataclass
class Reply:
    """`body` is bytes, or a file that is sent from `offset`."""

    status: int = 200
    body: bytes | Path = b""
    headers: dict = field(default_factory=dict)
    offset: int = 0
    length: int | None = None


def json_reply(value, status=200, headers=None):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})})


def route(methods, pattern):
    def register(handler):
        ROUTES.append((methods.split(), re.compile(pattern), handler))
        return handler

    return register


def _page(hub, request, items):
    start = int(request.query.get("cursor", 0))
    end, headers = start + hub.page_size, {}
    if end < len(items):
        query = urlencode(request.query | {"cursor": end})
        headers["Link"] = f'<{hub.url}{request.path}?{query}>; rel="next"'
    return json_reply(items[start:end], headers=headers)


def _entries(hub, commit, masked=False):
    folders = {str(parent) for path in commit.files for parent in PurePosixPath(path).parents} - {"."}
    entries = {path: {"type": "directory", "path": path, "oid": "0" * 40, "size": 0} for path in folders}
    for path, file in commit.files.items():
        entries[path] = {"type": "file", "path": path, "oid": file.blob_id, "size": file.size}
        if file.lfs and hub.hides_sha256:
            entries[path]["xetHash"] = file.xet_hash
        elif file.lfs:
            entries[path]["lfs"] = {
                "oid": "*" * 64 if masked else file.sha256,
                "size": file.size,
                "pointerSize": 134,
            }
    return dict(sorted(entries.items()))


@route("POST", "/api/repos/create")
def create_repo(hub, request):
    body = request.json()
    repo_id = f"{body['organization']}/{body['name']}"
    request.require_writer()
    if repo_id in hub.repos:
        raise Refusal(409, "You already created this model repo", url=f"{hub.url}/{repo_id}")
    hub.create(repo_id, private=body.get("visibility") == "private")
    return {"url": f"{hub.url}/{repo_id}"}


@route("DELETE", "/api/repos/delete")
def delete_repo(hub, request):
    request.require_writer()
    if not hub.repos.pop("{organization}/{name}".format(**request.json()), None):
        raise Refusal(404, "Repository not found", "RepoNotFound")
    return {}


@route("GET", "/api/models")
def models(hub, request):
    mine = (repo for repo in hub.repos.values() if repo.id.startswith(f"{request.query['author']}/"))
    return _page(
        hub, request, [{"id": repo.id, "private": repo.private} for repo in mine if request.sees(repo)]
    )


@route("POST", "/api/validate-yaml")
def validate_yaml(hub, request):
    front = re.match(r"---\n(.*?)\n---\n", request.json()["content"], re.DOTALL)
    try:
        base = (yaml.safe_load(front[1]) if front else {}).get("base_model", [])
    except yaml.YAMLError as error:
        return json_reply({"errors": [{"message": str(error)}], "warnings": []}, 400)
    wrong = [name for name in ([base] if isinstance(base, str) else base) if name.count("/") != 1]
    errors = [{"message": f'"base_model" with value "{name}" is not valid'} for name in wrong]
    return json_reply({"errors": errors, "warnings": []}, 400 if errors else 200)


@route("GET", rf"{API}(/revision/{REVISION})?")
def model_info(hub, request, repo, revision):
    if request.query.get("expand") == "usedStorage":
        return {"id": repo.id, "usedStorage": hub.stored_size(repo)}
    commit = repo.at(revision or "main")
    siblings = [{"rfilename": path} for path in sorted(commit.files)]
    if request.query.get("blobs"):
        entries = _entries(hub, commit)
        for sibling in siblings:
            entry = entries[sibling["rfilename"]]
            sibling |= {"size": entry["size"], "blobId": entry["oid"]}
            if "lfs" in entry:
                sibling["lfs"] = {"sha256": entry["lfs"]["oid"], **entry["lfs"]}
    gated = "auto" if repo.gated else False
    return {"id": repo.id, "sha": commit.id, "private": repo.private, "gated": gated, "siblings": siblings}


@route("GET", rf"{API}/auth-check(?P<write>/write)?")
def auth_check(hub, request, repo, write):
    request.require_writer() if write else request.require_access(repo)
    return {}


@route("GET", rf"{API}/refs")
def refs(hub, request, repo):
    def listed(kind, names):
        return [{"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": names[name]} for name in names]

    repo.listed.append({"branches": listed("heads", repo.branches), "tags": listed("tags", repo.tags)})
    return repo.listed[max(0, len(repo.listed) - 1 - hub.refs_lag)] | {"converts": []}


@route("GET", rf"{API}/tree/{REVISION}(/(?P<path>.+))?")
def tree(hub, request, repo, revision, path):
    entries, prefix = _entries(hub, repo.at(revision), repo.gated), f"{path}/" if path else ""
    if path and path not in entries:
        raise Refusal(404, f"{path} does not exist", "EntryNotFound")
    recursive = request.query.get("recursive", "").lower() in ("true", "1")
    below = [name for name in entries if name.startswith(prefix)]
    return _page(
        hub, request, [entries[name] for name in below if recursive or "/" not in name[len(prefix) :]]
    )


@route("POST", rf"{API}/paths-info/{REVISION}")
def paths_info(hub, request, repo, revision):
    entries = _entries(hub, repo.at(revision))
    return [entries[path] for path in parse_qs(request.body.decode()).get("paths", []) if path in entries]


@route("GET", rf"{API}/commits/{REVISION}")
def commits(hub, request, repo, revision):
    common = {"authors": [], "date": _DATE, "message": ""}
    return _page(
        hub, request, [{"id": one.id, "title": one.title, **common} for one in repo.history(revision)]
    )


@route("POST", rf"{API}/branch/(?P<name>[^/]+)")
def branch(hub, request, repo, name):
    request.require_writer()
    if name in repo.branches:
        raise Refusal(409, f"Reference already exists: refs/heads/{name}")
    repo.branches[name] = repo.at(request.json().get("startingPoint", "main")).id
    return {}


@route("POST", rf"{API}/tag/{REVISION}")
def tag(hub, request, repo, revision):
    request.require_writer()
    name = request.json()["tag"]
    if name in repo.tags:
        raise Refusal(409, f"Tag reference exists already: {name}")
    repo.tags[name] = repo.at(revision).id
    return {}


@route("DELETE", rf"{API}/tag/(?P<name>[^/]+)")
def delete_tag(hub, request, repo, name):
    request.require_writer()
    if repo.tags.pop(name, None) is None:
        raise Refusal(404, f"Invalid rev id: {name}", "RevisionNotFound")
    return {}


@route("POST", rf"{API}/preupload/{REVISION}")
def preupload(hub, request, repo, revision):
    request.require_writer()
    body, files, answers = request.json(), repo.at(revision).files, []
    stored = hub.blobs.path(files[".gitignore"].sha256).read_text() if ".gitignore" in files else ""
    patterns = (body.get("gitIgnore") or stored).splitlines()
    for item in body["files"]:
        path = item["path"]
        answer = {"path": path, "uploadMode": "lfs" if is_large(path, item["size"]) else "regular"}
        if hub.xet_v2 and answer["uploadMode"] == "lfs":
            answer["uploadMode"] = "xet"
        answer["shouldIgnore"] = any(fnmatch(path, pattern) for pattern in patterns)
        if (file := files.get(path)) and not (file.lfs and hub.hides_sha256):
            answer["oid"] = file.sha256 if file.lfs else file.blob_id
        answers.append(answer)
    return {"files": answers}


@route("POST", rf"/{_REPO}\.git/info/lfs/objects/batch")
def batch(hub, request, repo):
    request.require_writer()
    hub.require_room()
    objects = request.json()["objects"]
    for item in objects:
        if item["oid"] not in repo.uploaded:
            href = f"{hub.storage_url}/storage/{repo.id}/{item['oid']}"
            upload = {"href": f"{href}?signature={hub.signature}"}
            if hub.part_size and item["size"] > hub.part_size:
                numbers = range(1, -(-item["size"] // hub.part_size) + 1)
                upload["header"] = {"chunk_size": str(hub.part_size), **{n: f"{href}/{n}" for n in numbers}}
            item["actions"] = {
                "upload": upload,
                "verify": {"href": f"{hub.url}/{repo.id}.git/info/lfs/verify"},
            }
    return {"objects": objects}


@route("PUT", r"/storage/(?P<repo_id>[^/]+/[^/]+)/(?P<oid>\w+)(?P<part>/\d+)?")
def upload(hub, request, repo_id, oid, part):
    if part:
        return Reply(headers={"ETag": request.stored})
    # Storage takes the client's word for the SHA-256.
    hub.blobs.path(request.stored).replace(hub.blobs.path(oid))
    hub.repos[repo_id].uploaded.add(oid)
    return {}


@route("POST", r"/storage/(?P<repo_id>[^/]+/[^/]+)/(?P<oid>\w+)")
def complete_upload(hub, request, repo_id, oid):
    parts = request.json()["parts"]
    request.stored = hub.blobs.add(chunk for part in parts for chunk in hub.blobs.read(part["etag"]))
    return upload(hub, request, repo_id, oid, None)


@route("POST", rf"/{_REPO}\.git/info/lfs/verify")
def verify_upload(hub, request, repo):
    request.require_writer()
    if request.json()["oid"] not in repo.uploaded:
        raise Refusal(404, "Object does not exist")
    return {}


@route("POST", rf"{API}/commit/{REVISION}")
def commit(hub, request, repo, revision):
    request.require_writer()
    header, *operations = (json.loads(line) for line in request.body.splitlines())
    if revision not in repo.branches:
        raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
    if header["value"].get("parentCommit", repo.branches[revision]) != repo.branches[revision]:
        raise Refusal(412, "A commit has happened since. Please refresh and try again.")
    hub.require_room()
    if hub.commits_left == 0:
        raise Refusal(429, "You have exceeded the commit limit. You can retry this action in about 1 hour.")
    hub.commits_left -= 1
    files = dict(repo.at(revision).files)
    for operation in operations:
        kind, value = operation["key"], operation["value"]
        if kind == "file":
            files[value["path"]] = hub.blobs.regular(base64.b64decode(value["content"]))
        elif kind == "lfsFile":
            oid = value["oid"]
            sha256 = hub.by_xet_hash.get(oid, oid[::-1]) if value["algo"] == "xet" else oid
            if sha256 not in repo.uploaded:
                raise Refusal(400, f"An LFS pointer points to a file that does not exist: {value['path']}")
            files[value["path"]] = hub.blobs.large(sha256)
        elif kind == "deletedFolder":
            files = {path: file for path, file in files.items() if not path.startswith(value["path"])}
        elif files.pop(value["path"], None) is None:
            raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
    request.paths = [operation["value"]["path"] for operation in operations]
    commit_id = repo.commit(revision, files, header["value"]["summary"])
    return {"commitOid": commit_id, "commitUrl": f"{hub.url}/{repo.id}/commit/{commit_id}"}


@route("GET HEAD", r"/storage/(?P<sha256>\w+)")
def download(hub, request, sha256):
    file = hub.blobs.path(sha256)
    size, headers = file.stat().st_size, {"Accept-Ranges": "bytes"}
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if not wanted or hub.ignores_ranges:
        return Reply(200, file, headers)
    first, last = int(wanted[1]), min(int(wanted[2] or size), size - 1)
    if first >= size:
        raise Refusal(416, "Range not satisfiable")
    return Reply(
        206, file, headers | {"Content-Range": f"bytes {first}-{last}/{size}"}, first, last - first + 1
    )


@route("GET HEAD", rf"/{_REPO}/resolve/{REVISION}/(?P<path>.+)")
def resolve(hub, request, repo, revision, path):
    request.require_access(repo)
    commit = repo.at(revision)
    if path not in commit.files:
        raise Refusal(404, "Entry not found", "EntryNotFound")
    file, headers = commit.files[path], {"X-Repo-Commit": commit.id}
    if file.lfs and hub.egress_is_spent:
        raise Refusal(402, "This account has used up its downloads for the month", "EgressLimitReached")
    if file.lfs:
        etag = file.xet_hash if hub.hides_sha256 else file.sha256
        location = f"{hub.storage_url}/storage/{file.sha256}?signature={hub.signature}"
        linked = {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": file.size, "Location": location}
        return Reply(302, headers=headers | linked)
    reply = download(hub, request, file.sha256)
    reply.headers |= headers | {"ETag": f'"{file.blob_id}"'}
    return reply

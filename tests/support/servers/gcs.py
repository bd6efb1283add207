"""gcp-storage-emulator on loopback, behind a proxy that adds what it lacks.

The proxy follows Google's reference for the service: preconditions, errors as JSON, multipart
uploads of the XML API, moves, tests of permissions, and folders in a hierarchical namespace.
"""

import base64
import contextlib
import hashlib
import importlib.util
import json
import re
import sys
import threading
import uuid
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support.servers.process import HOST, ServerMissingError, environment, serving
from tests.support.servers.proxy import Proxy, Reply, Request, error_reply

_XML = '<{0} xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{1}</{0}>'
# Even in memory, the emulator serialises its whole catalogue after each write and never reads it
# back, so a run's time would grow with the square of its writes.
_EMULATOR = """
from gcp_storage_emulator import __main__, storage
storage.Storage._write_config_to_file = lambda self: None
__main__.main()
"""


def json_reply(status, content):
    return Reply(status, json.dumps(content).encode(), [("Content-Type", "application/json")])


def json_error(status, message):
    return json_reply(status, {"error": {"code": status, "message": message}})


def _hash(data):
    import google_crc32c

    return f"crc32c={base64.b64encode(google_crc32c.Checksum(data).digest()).decode()}"


class GcsServer(Proxy):
    def __init__(self, upstream):
        super().__init__(upstream)
        self.emulator = upstream
        self.uploads = {}  # The unfinished multipart uploads, by id.
        self.folders = {}  # For each bucket with a hierarchical namespace.
        self._lock = threading.Lock()  # A check and its request are one step.
        self._finished_sessions = {}

    def answer(self, request):
        if "/storage/v1/" not in request.target:
            return self._answer_multipart(request)
        with self._lock:
            reply = self._answer_json(request)
        if reply.status == 404:
            return json_error(404, "Not Found")
        return reply

    def _answer_json(self, request):
        _, bucket, kind, *rest = (
            *map(unquote, urlsplit(request.target).path.partition("/v1/")[2].split("/")),
            "",
            "",
        )
        session = request.query.get("upload_id")
        if session in self._finished_sessions:  # The service repeats its answer for a week.
            return self._finished_sessions[session]
        if session and request.method == "DELETE":
            return Reply(499)
        if kind == "iam":
            asked = parse_qs(urlsplit(request.target).query)["permissions"]
            found = {"kind": "storage#testIamPermissionsResponse", "permissions": asked}
            return json_reply(200, found)
        if kind == "folders":
            return self._answer_folder(request.method, bucket, rest[0])
        if rest[1:2] == ["moveTo"]:
            return self._move(request, bucket, rest[0], rest[3])
        if rest[1:2] == ["rewriteTo"]:
            return self._rewrite(request, bucket, rest[0], rest[3], rest[5])
        if not self._meets_precondition(request):
            return json_error(412, "Precondition Failed")
        reply = super().answer(request)
        # Where it has no bytes yet the service sends no range, but the emulator this one.
        reply.headers = [pair for pair in reply.headers if pair != ("Range", "bytes=0-0")]
        if session and reply.status == 200:
            self._finished_sessions[session] = reply
        if bucket in self.folders and reply.status == 200:
            return self._with_folders(self.folders[bucket], request, reply)
        return reply

    def _answer_multipart(self, request):
        """As in the service, these requests ignore preconditions."""
        query = request.query
        if "uploads" in query:
            upload_id = uuid.uuid4().hex
            headers = {name.lower(): value for name, value in request.headers.items()}
            metadata = {n[12:]: v for n, v in headers.items() if n.startswith("x-goog-meta-")}
            self.uploads[upload_id] = metadata, {}
            found = _XML.format(
                "InitiateMultipartUploadResult", f"<UploadId>{upload_id}</UploadId>"
            )
            return Reply(200, found.encode())
        if query.get("uploadId") not in self.uploads:
            return error_reply(404, "NoSuchUpload")
        metadata, parts = self.uploads[query["uploadId"]]
        if request.method == "PUT":
            checksum, etag = _hash(request.body), f'"{uuid.uuid4().hex}"'
            if request.headers.get("X-Goog-Hash", checksum) != checksum:
                return error_reply(400, "CrcMismatch")
            parts[query["partNumber"]] = etag, request.body
            md5 = f"md5={base64.b64encode(hashlib.md5(request.body).digest()).decode()}"
            hashes = [("X-Goog-Hash", checksum), ("X-Goog-Hash", md5)]
            return Reply(200, b"", [("ETag", etag), *hashes])
        del self.uploads[query["uploadId"]]
        if request.method == "DELETE":
            return Reply(204)
        listed = re.findall(r"<PartNumber>(\d+)</PartNumber><ETag>(.*?)<", request.body.decode())
        if any(parts[number][0] != etag for number, etag in listed):
            return error_reply(400, "InvalidPart")
        if any(len(parts[number][1]) < 5 << 20 for number, _ in listed[:-1]):
            return error_reply(400, "EntityTooSmall")
        self.put(f"gs:/{request.path}", b"".join(parts[n][1] for n, _ in listed), metadata)
        return Reply(200, _XML.format("CompleteMultipartUploadResult", "<ETag>1</ETag>").encode())

    def _move(self, request, bucket, source, target):
        source, target = (f"b/{bucket}/o/{quote(name, safe='')}" for name in (source, target))
        if self._generation(source) == "0":
            return Reply(404)
        if request.query.get("ifGenerationMatch") not in (None, self._generation(target)):
            return json_error(412, "Precondition Failed")
        moved = json.loads(self._call("POST", f"/storage/v1/{source}/rewriteTo/{target}").body)
        self._call("DELETE", f"/storage/v1/{source}")
        return json_reply(200, moved["resource"])

    def _rewrite(self, request, *names):
        """Each object has its own condition, and a description replaces the source's metadata."""
        source, target = (f"b/{names[n]}/o/{quote(names[n + 1], safe='')}" for n in (0, 2))
        if self._generation(source) == "0":
            return Reply(404)
        for name, path in ("ifSourceGenerationMatch", source), ("ifGenerationMatch", target):
            if request.query.get(name) not in (None, self._generation(path)):
                return json_error(412, "Precondition Failed")
        reply = self._call("POST", f"/storage/v1/{source}/rewriteTo/{target}")
        if request.body and reply.status == 200:
            body = json.dumps({"metadata": json.loads(request.body)["metadata"]}).encode()
            self._call("PATCH", f"/storage/v1/{target}", body, "application/json")
        return reply

    def _with_folders(self, folders, request, reply):
        """An upload makes the folders above it, and a listing shows them even when empty."""
        query = request.query
        self._make_folders(folders, query.get("name", ""))
        if "includeFoldersAsPrefixes" not in query:
            return reply
        page, child = json.loads(reply.body), re.escape(query["prefix"]) + "[^/]*/"
        children = {name for name in folders if re.fullmatch(child, name)}
        page["prefixes"] = sorted(children.union(page.get("prefixes", ())))
        return json_reply(200, page)

    def _make_folders(self, folders, name):
        folders.update(name[: slash.end()] for slash in re.finditer("/", name))

    def _answer_folder(self, method, bucket, name):
        if bucket not in self.folders:
            return json_error(409, "The bucket does not support hierarchical namespace.")
        if name not in self.folders[bucket]:
            return Reply(404)
        if method == "GET":
            return json_reply(200, {"kind": "storage#folder", "name": name})
        beneath = [*self.names(f"gs://{bucket}"), *self.folders[bucket] - {name}]
        if any(other.startswith(name) for other in beneath):
            return json_error(409, "The folder you tried to delete is not empty.")
        self.folders[bucket].remove(name)
        return Reply(204)

    def _generation(self, path):
        found = self._call("GET", f"/storage/v1/{path}")
        return json.loads(found.body)["generation"] if found.status == 200 else "0"

    def _meets_precondition(self, request):
        query = request.query
        wanted = query.get("ifGenerationMatch")
        is_final = not request.headers.get("Content-Range", "/*").endswith("/*")
        if wanted is None or (query.get("uploadType") == "resumable" and not is_final):
            return True
        path = request.target.partition("?")[0].partition("/storage/v1/")[2]
        path = path.removesuffix("/compose")
        if "name" in query:
            path += f"/{quote(query['name'], safe='')}"
        current = self._generation(path)
        return wanted == current or (
            current == "0" and request.method == "DELETE"
        )  # That is a 404.

    def _call(self, method, target, body=b"", content_type="application/octet-stream"):
        headers = {"Content-Length": len(body), "Content-Type": content_type}
        return super().answer(Request(method, target, headers, body))

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        body = json.dumps({"name": name}).encode()
        assert self._call("POST", "/storage/v1/b", body, "application/json").status == 200
        return f"gs://{name}"

    def put(self, url, data, metadata=None):
        bucket, _, name = url.removeprefix("gs://").partition("/")
        name = quote(name, safe="")
        target = f"/upload/storage/v1/b/{bucket}/o?uploadType=media&name={name}"
        kind = "application/octet-stream"
        if not data:  # The emulator fails on an empty media upload.
            target, kind = target.replace("=media", "=multipart"), "multipart/related; boundary=b"
            data = b"--b\r\n\r\n{}\r\n--b\r\n\r\n\r\n--b--"
        assert self._call("POST", target, data, kind).status == 200
        if metadata:
            body = json.dumps({"metadata": metadata}).encode()
            self._call("PATCH", f"/storage/v1/b/{bucket}/o/{name}", body, "application/json")

    def names(self, bucket_url):
        page = json.loads(self._call("GET", f"/storage/v1/b/{bucket_url[5:]}/o").body)
        return [item["name"] for item in page["items"]]

    def get(self, url):
        bucket, _, name = url.removeprefix("gs://").partition("/")
        reply = self._call("GET", f"/download/storage/v1/b/{bucket}/o/{quote(name, safe='')}")
        assert reply.status == 200
        return reply.body


def pointed_at(endpoint):
    """With an emulator named, gs:// is anonymous and looks for no credentials."""
    return environment(["gs"], STORAGE_EMULATOR_HOST=endpoint, NO_GCE_CHECK="true")


@contextlib.contextmanager
def gcs_server():
    if not importlib.util.find_spec("gcp_storage_emulator"):
        raise ServerMissingError("gcp-storage-emulator is not installed")
    command = [sys.executable, "-c", _EMULATOR, "start", "-q", "-M", "-H", HOST]
    with (
        serving(lambda port: [*command, "--port", str(port)]) as emulator,
        GcsServer(emulator) as server,
        pointed_at(server.endpoint),
    ):
        yield server

"""A mock bucket on loopback: the subset of Cloud Storage's JSON API for gcsfs and TensorStore."""

import collections
import contextlib
import functools
import http.server
import itertools
import json
import os
import re
import threading
import types
import uuid
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec.config
from etils import epath

from biat_tsc.utils import errors

GCSFS_ATTEMPTS = 6  # Per request, before gcsfs raises an error.


class StoredObject(NamedTuple):
    data: bytes
    generation: int


class Bucket(http.server.ThreadingHTTPServer):
    """`objects` maps names to contents, and `uploads` counts the uploads of each name."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.faults = {}, collections.Counter(), []
        self.sessions, self.generations, self.lock = {}, itertools.count(1), threading.Lock()

    def fail(self, method, substring, times=10**6, status=503):
        """Rejects the next `times` requests for objects whose name contains `substring`."""
        self.faults.append(
            {"method": method, "substring": substring, "times": times, "status": status}
        )

    def handle_request(self, method, url, headers, body):
        """Returns the status, the body and optionally the headers."""
        query = dict(parse_qsl(urlsplit(url).query))
        path = urlsplit(url).path.partition("/storage/v1/b/bucket")[2]
        name, _, new_name = map(unquote, path.removeprefix("/o").partition("/moveTo/o/"))
        name = name[1:] or query.get("name", "")
        if query.get("uploadType") == "multipart":
            name, body = _parse_multipart(headers, body)
        elif query.get("uploadType") == "resumable" and not name:
            name = json.loads(body)["name"]
        for fault in self.faults:
            if fault["method"] == method and fault["substring"] in name and fault["times"]:
                fault["times"] -= 1
                return fault["status"], {"error": {"message": "Injected fault"}}

        stored = self.objects.get(name)
        generation = str(stored.generation if stored else 0)
        if not path:
            return 200, {"kind": "storage#bucket", "name": "bucket"}
        if not name:
            return 200, self._list_objects(query)
        if not stored and (method != "POST" or new_name):
            return 404, {"error": {"message": "No such object"}}
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {"error": {"message": "Precondition failed"}}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b""
        if new_name:
            return 200, self._store_object(new_name, self.objects.pop(name).data)
        if method == "POST":
            return self._handle_upload(name, query, headers, body)
        if method == "DELETE":
            del self.objects[name]
            return 204, b""
        if query.get("generation", generation) != generation:
            return 404, b""
        if query.get("alt") == "media":
            return _read_range(stored, headers["Range"])
        return 200, self._get_metadata(name)

    def _get_metadata(self, name):
        data, generation = self.objects[name]
        metadata = {"size": str(len(data)), "generation": str(generation), "metageneration": "1"}
        return {"name": name, "bucket": "bucket", "updated": "2020-01-01T00:00:00.000Z", **metadata}

    def _list_objects(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        for name in sorted(self.objects):
            is_in_range = (
                query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff")
            )
            if is_in_range and name.startswith(prefix):
                directory, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    prefixes.add(f"{prefix}{directory}/")
                else:
                    items.append(self._get_metadata(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def _handle_upload(self, name, query, headers, body):
        if query.get("uploadType") == "resumable":
            self.sessions[session := uuid.uuid4().hex] = b""
            location = f"{self.url}/upload/storage/v1/b/bucket/o?name={name}&upload_id={session}"
            return 200, b"", {"Location": location}
        if session := query.get("upload_id"):
            body = self.sessions[session] = self.sessions[session] + body
            if headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(body) - 1}"}
        return 200, self._store_object(name, body)

    def _store_object(self, name, data):
        self.objects[name] = StoredObject(data, next(self.generations))
        self.uploads[name] += 1
        return self._get_metadata(name)


def _parse_multipart(headers, body):
    parts = body.split(f"--{headers.get_boundary()}".encode())[1:3]
    newline = b"\r\n" if parts[0].startswith(b"\r") else b"\n"
    metadata, data = (section.partition(newline * 2)[2].removesuffix(newline) for section in parts)
    return json.loads(metadata)["name"], data


def _read_range(stored, range_header):
    headers = {"x-goog-generation": stored.generation, "x-goog-metageneration": 1}
    if not range_header:
        return 200, stored.data, headers
    first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", range_header).groups()
    size = len(stored.data)
    span = range(size)[
        slice(int(first), int(last or size) + 1) if first else slice(-int(last), None)
    ]
    if not span:
        return 416, b""
    headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{size}"
    return 206, stored.data[span.start : span.stop], headers


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve_request(self):
        request_body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        with self.server.lock:
            status, body, *headers = self.server.handle_request(
                self.command, self.path, self.headers, request_body
            )
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(*headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_DELETE = serve_request

    def handle(self):
        with contextlib.suppress(ConnectionError):  # gcsfs drops one of two parallel requests.
            super().handle()

    def log_message(self, *_):
        pass


@functools.cache
def _start_bucket():
    """The server and its settings last until exit, since clients write from their own threads.

    Each setting prevents a client from contacting Google's hosts or a metadata server.
    """
    bucket = Bucket()
    threading.Thread(target=bucket.serve_forever, daemon=True).start()
    fsspec.config.conf.setdefault("gs", {})["token"] = "anon"
    os.environ |= {
        "STORAGE_EMULATOR_HOST": bucket.url,  # gcsfs and google.cloud.storage.
        "FSSPEC_GS_TOKEN": "anon",
        "GCSFS_NO_TELEMETRY": "1",
        "TENSORSTORE_GCS_HTTP_URL": bucket.url,
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",  # It ends TensorStore's credential search.
        # Orbax queries a bucket's layout over gRPC, unless the first credential source fails.
        "GOOGLE_APPLICATION_CREDENTIALS": f"{os.devnull}/missing",
        "NO_GCE_CHECK": "true",
        "EPATH_USE_TF": "0",
        "no_proxy": "*",
    }
    return bucket


def reset_bucket():
    """Returns the empty gs://bucket, which this process and its subprocesses can access."""
    bucket = _start_bucket()
    for collection in (bucket.objects, bucket.uploads, bucket.faults):
        collection.clear()
    return bucket


def disable_retry_delays(monkeypatch):
    """Removes the delays between attempts, in this package and in gcsfs."""
    import gcsfs.retry

    async def skip_sleep(_):
        pass

    fake_asyncio = types.SimpleNamespace(**vars(gcsfs.retry.asyncio) | {"sleep": skip_sleep})
    monkeypatch.setattr(gcsfs.retry, "asyncio", fake_asyncio)
    monkeypatch.setattr(errors, "RETRY_DELAYS_SECONDS", (0,) * len(errors.RETRY_DELAYS_SECONDS))


def read_records_through_gcsfs(monkeypatch, directory):
    """array-record has a client of its own, which would search for credentials."""
    from array_record.python import array_record_module

    reader = array_record_module.ArrayRecordReader

    def open_copy(path, **options):
        (copy := directory / uuid.uuid4().hex).write_bytes(epath.Path(path).read_bytes())
        return reader(str(copy), **options)

    monkeypatch.setattr(array_record_module, "ArrayRecordReader", open_copy)

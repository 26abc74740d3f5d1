"""A real S3 server on loopback, and a proxy that stands before it and misbehaves on demand."""

import contextlib
import http.client
import http.server
import json
import os
import shutil
import socket
import struct
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from pyarrow import fs
from support import ROOT, free_ports, wait_until

HOST = "127.0.0.1"
BUCKETS = ("runs", "whole")
# AWS's own secrets hold slashes and plus signs too.
KEY, SECRET = "writer", "hush/hush+7f3a"
READ_ONLY, WRITE_ONLY, _ADMIN = "reader:hush/c41d", "poster:hush/99e0", "admin:hush/0b2e"
_NO_WEED = (
    "these tests need SeaweedFS's `weed` on PATH, or in .venv-seaweedfs. Install it with\n"
    f'micromamba create -y -p "{ROOT}/.venv-seaweedfs" -c conda-forge seaweedfs'
)


@dataclass
class Endpoint:
    port: int

    def uri(self, path, keys=f"{KEY}:{SECRET}"):
        return f"s3://{keys and keys + '@'}{path}?endpoint_override={HOST}:{self.port}&scheme=http"

    def variables(self):
        return {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }

    def files(self, keys=f"{KEY}:{SECRET}", **options):
        """The view of a reader that has no xrt."""
        key, secret = keys.split(":")
        where = {"endpoint_override": f"{HOST}:{self.port}", "scheme": "http", "region": "us-east-1"}
        return fs.S3FileSystem(access_key=key, secret_key=secret, request_timeout=60, **where, **options)

    def objects(self, path):
        files = self.files()
        listed = files.get_file_info(fs.FileSelector(path, recursive=True, allow_not_found=True))
        return {
            info.path.removeprefix(f"{path}/"): files.open_input_file(info.path).read()
            for info in listed
            if info.is_file
        }


def confine(patch):
    """No key, profile or endpoint of the developer's is used, and no metadata address is asked."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "XRT_STORE_"))]:
        patch.delenv(name)
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        patch.setenv(name, os.devnull)


@contextlib.contextmanager
def seaweedfs(folder):
    """Gives its S3 endpoint, and its process."""
    weed = shutil.which("weed", path=f"{os.environ['PATH']}{os.pathsep}{ROOT}/.venv-seaweedfs/bin")
    assert weed, _NO_WEED
    rights = {
        f"{KEY}:{SECRET}": ["Read", "List", "Write"],
        READ_ONLY: ["Read", "List"],
        WRITE_ONLY: ["List", "Write"],
        _ADMIN: ["Admin"],
    }
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
        for keys, actions in rights.items()
        for key, secret in [keys.split(":")]
    ]
    (folder / "keys.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    flags = dict(zip(names, ports, strict=True)) | {
        **dict.fromkeys(["ip", "ip.bind", "s3.ip.bind"], HOST),
        **dict.fromkeys(["master.telemetry", "s3.iam"], "false"),
        "dir": folder,
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        "s3.config": folder / "keys.json",
        "s3.port.iceberg": 0,
        "master.raftHashicorp": "true",  # It elects itself sooner.
        "master.volumeSizeLimitMB": 256,
        "volume.max": 64,
        "volume.minFreeSpace": 0,
    }
    command = [weed, f"-logdir={folder}", "server", "-s3", *(f"-{name}={at}" for name, at in flags.items())]
    endpoint, log = Endpoint(flags["s3.port"]), folder / "output"

    def is_up():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex((HOST, endpoint.port)) == 0

    with log.open("w") as sink, subprocess.Popen(command, cwd=folder, stdout=sink, stderr=sink) as process:
        try:
            wait_until(is_up, "SeaweedFS listen")
            files = endpoint.files(_ADMIN, allow_bucket_creation=True)
            for bucket in BUCKETS:
                files.create_dir(bucket)
            # SeaweedFS may take 15 s over a bucket's first object.
            with files.open_output_stream(f"{BUCKETS[0]}/first") as stream:
                stream.write(b"first")
            yield endpoint, process
        finally:
            process.kill()
            for port in ports:  # No flag moves these.
                for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    path.unlink()


class Proxy(Endpoint):
    """`fault(method, path)` says what befalls a request. None passes it on. The others are:

    (status, code)  an S3 error, without asking the server
    "reset"         the connection is reset before the server is asked
    "lost"          the server does it, and the connection is reset in place of the answer
    "cut"           the answer ends halfway through its body
    "silence"       no answer comes
    """

    def __init__(self, upstream, delay=0):
        self.upstream, self.delay, self.port = upstream, delay, 0
        self.fault = lambda method, path: None
        self.requests, self.faults, self.connections = [], [], set()
        self.come_back()

    def come_back(self):
        self._server = _Server((HOST, self.port), _Handler)
        self._server.proxy, self.port = self, self._server.server_port
        self.is_away = threading.Event()
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def go_away(self):
        """Nothing listens on its port, until `come_back`."""
        self.is_away.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):  # Its handler has just closed it.
                connection.shutdown(socket.SHUT_RDWR)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.proxy.connections.add(self.connection)
        with contextlib.suppress(ConnectionError):  # Drivers are killed, and `go_away` hangs up.
            super().handle()
        self.server.proxy.connections.discard(self.connection)

    def relay(self):
        proxy, body = self.server.proxy, self._body()
        proxy.requests.append((self.command, self.path))
        if fault := proxy.fault(self.command, self.path):
            proxy.faults.append((self.command, self.path))
        time.sleep(proxy.delay)
        if isinstance(fault, tuple):
            error = f"<Error><Code>{fault[1]}</Code><Message>planted</Message></Error>" if fault[1] else ""
            return self._answer(fault[0], [("Content-Length", len(error))], error.encode())
        if fault == "silence":
            proxy.is_away.wait()
        if fault in ("reset", "silence"):
            return self._reset()
        with contextlib.closing(http.client.HTTPConnection(HOST, proxy.upstream.port)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            contents = answer.read()
        if fault == "lost":
            return self._reset()
        headers = [header for header in answer.getheaders() if header[0] != "Transfer-Encoding"]
        headers += [] if answer.getheader("Content-Length") else [("Content-Length", len(contents))]
        self._answer(answer.status, headers, contents[: len(contents) // 2] if fault == "cut" else contents)
        self.close_connection = fault == "cut"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _body(self):
        """As it came, chunks and all, since the signature covers the headers that describe it."""
        if self.headers["Transfer-Encoding"] != "chunked":
            size = int(self.headers["Content-Length"] or 0)
            if len(body := self.rfile.read(size)) < size:
                raise ConnectionResetError
            return body
        pieces = []
        while line := self.rfile.readline():
            size = int(line, 16)
            pieces += [line, self.rfile.read(size + 2)]
            if not size:
                return b"".join(pieces)
        raise ConnectionResetError

    def _answer(self, status, headers, contents):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else contents)

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

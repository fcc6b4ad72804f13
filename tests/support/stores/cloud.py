"""Azure on Azurite, and GCS on MinIO behind a front that speaks GCS's headers."""

import base64
import contextlib
import email.utils
import hmac
import http.client
import os
import subprocess
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from .. import USER_ENV, tools
from ..processes import Server, accepts, free_port
from ..proxy import Proxy, Reply
from . import Store

KINDS = ["gs", "azure", "abfss"]

ACCOUNT, ACCOUNT_KEY = "ferrytest", base64.b64encode(b"the key of the test account").decode()
AZURE_VERSION = "2021-08-06"


def _azurite_command():
    node = tools.conda("node", "nodejs=22.22.3") / "bin"
    env = USER_ENV | {"PATH": f"{node}{os.pathsep}{USER_ENV['PATH']}"}
    package = "azurite@3.35.0"
    install = [node / "npm", "install", "--silent", "--ignore-scripts", "--no-audit", "--no-fund", package, "--prefix"]
    folder = tools.installed("azurite", package, lambda folder: subprocess.run([*install, folder], check=True, env=env))
    return [node / "node", folder / "node_modules/azurite/dist/src/blob/main.js"]


def _signed(text):
    return base64.b64encode(hmac.digest(base64.b64decode(ACCOUNT_KEY), text.encode(), "sha256")).decode()


class Azurite(Server):
    def __init__(self):
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}/{ACCOUNT}"
        flags = "--disableTelemetry --inMemoryPersistence --skipApiVersionCheck --disableProductStyleUrl --silent"
        command = [*_azurite_command(), "--blobHost", "127.0.0.1", "--blobPort", self.port, *flags.split()]
        super().__init__(command, lambda: accepts(self.port), {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"})

    def call(self, method, target, **headers):
        """A request without a body, signed with the account's key. It must succeed."""
        headers = {f"x-ms-{name.replace('_', '-')}": value for name, value in headers.items()}
        headers |= {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": AZURE_VERSION}
        url = urlsplit(f"/{ACCOUNT}/{target}")
        lines = [method, *[""] * 11, *(f"{name}:{value}" for name, value in sorted(headers.items()))]
        lines += [f"/{ACCOUNT}{url.path}", *(f"{name}:{value}" for name, value in sorted(parse_qsl(url.query)))]
        headers["Authorization"] = f"SharedKey {ACCOUNT}:" + _signed("\n".join(lines))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, url.geturl(), headers=headers)
            reply = connection.getresponse()
            assert reply.status < 300, reply.read()

    def sas(self, container, rights):
        """A shared access signature for one container."""
        expiry = "2099-01-01T00:00:00Z"
        fields = [rights, "", expiry, f"/blob/{ACCOUNT}/{container}", "", "", "", AZURE_VERSION, "c", *[""] * 7]
        signature = _signed("\n".join(fields)).replace("+", "%2B")
        return f"?sv={AZURE_VERSION}&sr=c&sp={rights}&se={expiry}&sig={signature}"


class GcsFront:
    """A rule for a Proxy before MinIO. A generation is made from the object's tag."""

    def __init__(self):
        self.tags = {}

    def __call__(self, exchange):
        headers = exchange.headers
        del headers["Authorization"]
        # MinIO looks the bucket up before it decodes the path.
        _, bucket, *rest = exchange.path.split("?")[0].split("/", 2)
        exchange.path = exchange.path.replace(bucket, unquote(bucket), 1)
        if (generation := headers["x-goog-if-generation-match"]) is not None:
            if "uploadId=" in exchange.path:
                return exchange.fail(400, "InvalidArgument")
            # MinIO checks a condition on an upload, but not on a copy.
            if headers["x-goog-copy-source"]:
                if self._generation_of(exchange) != generation:
                    return exchange.fail(412, "PreconditionFailed")
            elif generation == "0":
                headers["If-None-Match"] = "*"
            else:
                headers["If-Match"] = self.tags.get(generation, "none")
        for name, value in list(headers.items()):
            if name.lower().startswith(("x-goog-meta-", "x-goog-copy-source")):
                headers[name.lower().replace("x-goog-", "x-amz-")] = value
        reply = exchange.fetch()
        renamed = {name.replace("x-amz-meta-", "x-goog-meta-"): value for name, value in reply.headers.items()}
        if rest and (tag := reply.headers.get("etag")):
            renamed["x-goog-generation"] = self._generation(tag)
        exchange.send(Reply(reply.status, renamed, reply.body))

    def _generation(self, tag):
        generation = str(int(tag.strip('"')[:13], 16) + 1)
        self.tags[generation] = tag
        return generation

    def _generation_of(self, exchange):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", exchange.proxy.upstream_port)) as upstream:
            upstream.request("HEAD", exchange.path)
            tag = upstream.getresponse().getheader("etag")
        return self._generation(tag) if tag else "0"


@pytest.fixture(scope="session")
def azurite():
    with Azurite() as server:
        yield server


@pytest.fixture
def container(azurite):
    name = f"c-{uuid.uuid4().hex[:12]}"
    azurite.call("PUT", f"{name}?restype=container")
    yield name
    # Azurite keeps it in memory.
    azurite.call("DELETE", f"{name}?restype=container")


def _azure_store(kind, url, azurite):
    connection = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={azurite.endpoint}"
    options = {"endpoint": azurite.endpoint, "account_key": ACCOUNT_KEY}
    return Store(kind, url, options, {"AZURE_STORAGE_CONNECTION_STRING": connection})


@pytest.fixture
def azure_store(azurite, container):
    return _azure_store("azure", f"azure://{container}@{ACCOUNT}.blob.core.windows.net/pre/fix", azurite)


@pytest.fixture
def abfss_store(azurite, container):
    return _azure_store("abfss", f"abfss://{container}@{ACCOUNT}.dfs.core.windows.net", azurite)


@pytest.fixture
def gcs(minio):
    with Proxy(minio.port, GcsFront()) as front:
        yield front


@pytest.fixture
def gs_store(minio, gcs):
    url = f"gs://{minio.new_bucket(public=True)}/pre/fix"
    return Store("gs", url, {"endpoint": gcs.endpoint, "token": "test-token"}, {"STORAGE_EMULATOR_HOST": gcs.endpoint})

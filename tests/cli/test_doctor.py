import json
import os
import re
import socket
import ssl
import subprocess
from pathlib import Path

import pytest

from support import cuda
from support.abi import FerryError
from support.cli import FERRY, ferry, flags, rows
from support.kv import Kv
from support.minio import ACCESS_KEY, SECRET_KEY
from support.processes import free_port, run
from support.proxy import Proxy
from support.stores.valkey import PASSWORD
from support.valkey import Valkey


def checks(url, options=None, **settings):
    return {(row["subject"], row["check"]): row for row in rows("doctor", url, options=options, **settings)}


def diagnosis(url, options=None, **settings):
    """The first check that failed, and all that is said of it."""
    done = ferry("--json", "doctor", url, options=options, code=1, **settings)
    assert SECRET_KEY not in done.stdout + done.stderr and "hush" not in done.stdout + done.stderr
    failed = [row for row in map(json.loads, done.stdout.splitlines()) if row["result"] == "fail"]
    assert all(row["fix"] for row in failed)
    return "{subject} {check}: {detail} => {fix}".format(**failed[0])


def test_a_sound_store_passes_and_nothing_is_left(runtime, kv_store):
    found = checks(kv_store.url, kv_store.options, code=0 if kv_store.has_conditions else 1)
    assert [found["store", check]["result"] for check in ("list", "lookup", "delete", "write", "read")] == ["ok"] * 5
    assert found["store", "create-only write"]["result"] == ("ok" if kv_store.has_conditions else "fail")
    assert "hush" not in json.dumps(list(found.values()))
    assert Kv(runtime, kv_store.url, **kv_store.options).keys() == []


def test_it_names_the_endpoint_region_and_source_of_credentials(minio_tls, tmp_path):
    url, env = f"s3://{minio_tls.new_bucket()}", minio_tls.client_env
    found = checks(url, env=env)
    assert found["store", "requests go to"]["detail"] == f"{minio_tls.endpoint}/{url[5:]}"
    assert [found["store", name]["detail"] for name in ("region", "credentials")] == ["us-east-1", "AWS_ACCESS_KEY_ID"]
    assert [found["store", name]["result"] for name in ("dns", "connect", "tls", "conditional replace")] == ["ok"] * 4

    (tmp_path / "keys").write_text(f"[ops]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n")
    found = checks(url, {"profile": "ops"}, env=env | {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "keys"})
    assert found["store", "credentials"]["detail"] == "profile 'ops'"


def test_folders_that_did_not_exist_are_not_made(tmp_path, ram_folder):
    tier = {"tier.ram": f"cache://{ram_folder}/a/b", "tier.ram.max_bytes": "1MiB", "write": "behind"}
    assert checks(tmp_path / "new" / "kv", tier)["tier ram", "read"]["result"] == "ok"
    assert list(tmp_path.iterdir()) == list(ram_folder.parent.iterdir()) == []
    checks(tmp_path)
    assert tmp_path.exists()


@pytest.mark.parametrize("is_made", [False, True])
def test_a_killed_trial_leaves_nothing(ram_folder, is_made):
    """The store never answers, so the tier's trial is still open."""
    if is_made:
        ram_folder.mkdir()
        (ram_folder / "ferry-cache.new").write_text("left by a server that was killed")
    tier = flags({"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "64Mi"})
    with socket.create_server(("127.0.0.1", port := free_port())) as listener:
        doctor = subprocess.Popen([FERRY, "doctor", f"valkey://127.0.0.1:{port}", *tier], stdout=subprocess.DEVNULL)
        with listener.accept()[0]:
            held = [link.stat().st_size for link in Path(f"/proc/{doctor.pid}/fd").iterdir() if link.is_file()]
            doctor.kill()
    assert doctor.wait() == -9 and max(held) > 64 << 20
    assert list(ram_folder.parent.rglob("*")) == [ram_folder] * is_made


def test_what_a_killed_run_left_long_ago_is_removed(tmp_path):
    old, new = ([tmp_path / f"ferry-doctor-{n:016}", tmp_path / f".ferry-trial-{n}"] for n in range(2))
    for key, folder in old, new:
        key.touch()
        folder.mkdir()
    for path in old:
        os.utime(path, (1e9, 1e9))
    checks(tmp_path)
    checks(tmp_path / "absent")
    assert set(tmp_path.iterdir()) == set(new)


def test_tiers_that_fit_only_singly(tmp_path):
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none "$0" && exec "$@"', tmp_path]
    a, b = (flags({f"tier.{name}": f"cache://{tmp_path}/{name}", f"tier.{name}.max_bytes": "40Mi"}) for name in "ab")
    run(*small, FERRY, "doctor", "mem://last", *a)
    assert "/b: it needs" in run(*small, FERRY, "doctor", "mem://last", *a, *b, code=1).stdout


@pytest.mark.parametrize(
    "line", ["io_threads=2", "max_files=5", "runtime.io_threads=2", "tier.a=/kv", "tier.a=mem://a\ntier.b=mem://a"]
)
def test_it_refuses_the_options_file_that_a_server_does(runtime, tmp_path, line):
    (file := tmp_path / "kv.conf").write_text(line.replace("/kv", str(tmp_path)))
    with pytest.raises(FerryError) as refusal:
        Kv(runtime, "mem://last", options_file=file)
    assert str(refusal.value).removeprefix("INVALID: ") in diagnosis("mem://last", {"options_file": file})
    checks("mem://last", {"io_threads": 2})


ENGINE_CONFIGS = {
    "tier": lambda own: {
        "kv_connector_extra_config": {
            "secondary_tiers": [
                {"type": "other", "url": "x"},
                {"type": "FerryTier", "module_path": "ferry.vllm.tier"} | own,
            ]
        }
    },
    "connector": lambda own: {"kv_connector_module_path": "ferry.vllm.connector", "kv_connector_extra_config": own},
    "sglang": lambda own: {"backend_name": "ferry", "module_path": "ferry.sglang", "interface_v1": 1, "ferry": own},
    "lmcache": lambda own: {"module_path": "ferry.lmcache", "adapter_params": own | {"flatten": True}},
    "bare": lambda own: own,
}


@pytest.mark.parametrize("config", ENGINE_CONFIGS.values(), ids=ENGINE_CONFIGS)
def test_it_reads_an_engines_json(tmp_path, ram_folder, config):
    tier = {"ram": {"url": f"cache://{ram_folder}", "max_bytes": 2097152.0, "ttl": 60, "touch": True, "group": None}}
    own = {"url": "mem://last", "tier": tier, "namespace": "a", "lookup_timeout": "1s", "runtime": {"io_threads": 2}}
    (file := tmp_path / "config").write_text(json.dumps(config(own), indent=2), encoding="utf-16")
    for given in json.dumps(config(own)), file, f"@{file}":
        assert checks(given)["tier ram", "max_bytes"]["detail"] == "2097152"
    assert checks(file, {"tier.ram.max_bytes": "1Mi"})["tier ram", "max_bytes"]["detail"] == "1048576"
    assert "the JSON: unknown kv option 'io_threads'" in diagnosis(json.dumps(config(own | {"io_threads": 2})))
    assert "unknown runtime option 'threads'" in diagnosis(json.dumps(config(own | {"runtime": {"threads": 2}})))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"password": hush}', "is not JSON"),
        ("{}", "no settings for Ferry"),
        ('{"module_path": "ferry.sglang"}', "no url"),
    ],
)
def test_json_that_names_no_store(text, cause):
    said = ferry("doctor", text, code=2).stderr
    assert cause in said and "hush" not in said


@pytest.mark.parametrize("url", ["s3:/b/x", "s3//b/x", "S3:b/x", "s3;//b/x", "gs:\\b"])
def test_a_mistyped_url_is_no_path(tmp_path, url):
    (tmp_path / "f").touch()
    done = subprocess.run([FERRY, "cp", "f", url], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2 and "://" in done.stderr and os.listdir(tmp_path) == ["f"]


def test_a_live_cache_keeps_its_size_and_its_chunks(runtime, ram_cache_store):
    kv = Kv(runtime, ram_cache_store.url, max_bytes="2MiB")
    kv.put({"key": b"value"}).ok()
    row = checks(ram_cache_store.url, {"max_bytes": "4MiB", "resize": "true"})["store", "max_bytes"]
    assert row["result"] == "warn" and "2.00 MiB" in row["detail"] and "--resize" in row["fix"]
    assert kv.keys() == ["key"]


def test_the_cuda_driver(mem_store):
    assert checks(mem_store.url, env=cuda.standin_env())["ferry", "cuda driver"]["result"] == "ok"


def test_a_wrong_secret(s3_store):
    said = diagnosis(s3_store.url, s3_store.options | {"secret_access_key": "hush"})
    assert "SignatureDoesNotMatch" in said and "correct the credentials" in said


def test_no_credentials(minio, bucket):
    said = diagnosis(f"s3://{bucket}", {"endpoint": minio.endpoint})
    assert "no credentials; tried" in said and "options_file" in said


def test_a_misspelt_bucket(minio):
    said = diagnosis("s3://no-such-bucket", minio.options)
    assert "NoSuchBucket" in said and "create the bucket" in said


def test_a_host_that_does_not_resolve():
    """With no network at all, so that no name server is asked."""
    command = ["unshare", "-rn", FERRY, "doctor", "s3://anonymous@b", "-o", "endpoint=http://minoi.invalid:9000"]
    assert "minoi.invalid does not resolve" in run(*command, code=1).stdout


def test_a_wrong_port(s3_store):
    said = diagnosis(s3_store.url, s3_store.options | {"endpoint": f"http://127.0.0.1:{free_port()}"})
    assert said.startswith("store connect") and "refused" in said and "port" in said


def test_a_dead_proxy(s3_store):
    """The store's name is left to the proxy, so nothing looks it up."""
    through = {"endpoint": "http://minio.invalid", "proxy": f"http://user:hush@127.0.0.1:{free_port()}"}
    said = diagnosis(s3_store.url, s3_store.options | through)
    assert said.startswith("store connect") and "NO_PROXY" in said


def test_a_private_authority(minio_tls):
    said = diagnosis("s3://anonymous@b", {"endpoint": minio_tls.endpoint})
    assert said.startswith("store tls") and "UnknownIssuer" in said and "ca_bundle" in said


def test_https_to_a_plain_port(minio):
    said = diagnosis("s3://anonymous@b", {"endpoint": minio.endpoint.replace("http:", "https:")})
    assert said.startswith("store tls") and "if it has no TLS" in said


def test_http_to_a_tls_port(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue("doctor"))
    with Proxy(tls=context) as server:
        assert "whether it wants TLS" in diagnosis("s3://anonymous@b", {"endpoint": f"http://127.0.0.1:{server.port}"})


@pytest.mark.parametrize(("denied", "advice"), [("PutObject", "store write"), ("DeleteObject", "store delete")])
def test_a_missing_permission(minio, bucket, denied, advice):
    actions = [f"s3:{name}" for name in ("GetObject", "PutObject", "DeleteObject", "ListBucket") if name != denied]
    resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    statement = {"Effect": "Allow", "Principal": "*", "Action": actions, "Resource": resources}
    minio.s3.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}))
    said = diagnosis(f"s3://anonymous@{bucket}", {"endpoint": minio.endpoint})
    assert said.startswith(advice) and f"s3:{denied}" in said
    assert minio.s3.list_objects_v2(Bucket=bucket)["KeyCount"] == 0


def test_a_store_that_ignores_conditions(minio, proxy):
    proxy.rule = lambda exchange: exchange.headers.__delitem__("If-None-Match")
    said = diagnosis(f"s3://anonymous@{minio.new_bucket(public=True)}", {"endpoint": proxy.endpoint})
    assert said.startswith("store create-only write") and "ignored the condition" in said


def test_a_tier_that_does_not_fit(mem_store, ram_folder):
    said = diagnosis(mem_store.url, {"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "15TiB"})
    assert said.startswith("tier ram open") and str(ram_folder) in said and "--shm-size" in said


def test_a_cache_that_others_can_read(runtime, ram_cache_store, ram_folder):
    Kv(runtime, ram_cache_store.url, max_bytes="1MiB")
    os.chmod(ram_folder / "ferry-cache", 0o666)
    assert "group" in diagnosis(ram_cache_store.url)


def test_a_wrong_password(shared_valkey):
    said = diagnosis(f"valkey://default:hush@{shared_valkey.host}")
    assert said.startswith("store access") and "password" in said
    assert checks(f"valkey://{shared_valkey.host}", {"password": PASSWORD})["store", "write"]["result"] == "ok"


def test_a_full_server_that_may_not_evict(tmp_path):
    with Valkey(tmp_path, maxmemory=1, maxmemory_policy="noeviction") as server:
        assert "maxmemory-policy" in diagnosis(server.url)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("tier.ram.max_byte=1MiB", "'max_bytes'"), ("tier.rma.max_bytes=1MiB", "no tier.rma"), ("write=later", "behind")],
)
def test_a_slip_in_the_options_file(tmp_path, line, cause):
    (file := tmp_path / "kv.conf").write_text(f"tier.ram=mem://front\n{line}\n")
    said = diagnosis("mem://last", {"options_file": file})
    assert f"{file}, line 2" in said and cause in said


def test_an_option_without_a_name_is_not_repeated():
    done = subprocess.run([FERRY, "doctor", "mem://b", "-o", "hush"], capture_output=True, text=True)
    assert done.returncode == 2 and "name=value" in done.stderr and "hush" not in done.stderr


@pytest.mark.parametrize(
    "url",
    [
        "redis://HOST/0?password=hush",
        "redis://HOST?password=hush@127.0.0.2:PORT",
        "redis://HOST#hush",
        "redis://HOST,password=hush",
        "redis://HOST/hush",
        "redis://default:hush",
        "redis://:hush/@HOST/x",
        "redis:/:hush@HOST",
        "redis//:hush@HOST",
        "default:hush@HOST",
        "HOST,password=hush",
        "default:hush@redis://HOST",
        "redis+sentinel://hush@HOST",
        "s3://id:hush/more@bucket",
        "s3://id:hush",
        "mem://bucket/kv?secret_access_key=hush",
        "mem://bucket/kv?sv=2024&sig=hush",
    ],
)
def test_a_password_is_never_printed_however_malformed_its_url(url, tmp_path):
    url = url.replace("HOST", "127.0.0.1:PORT").replace("PORT", str(free_port()))
    for command in ["doctor", url], ["ls", url], ["rm", "-r", url], ["doctor", "mem://b", "-o", f"tier.near={url}"]:
        done = subprocess.run([FERRY, *command], capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode in (1, 2) and not re.search("hush|127.0.0.2", done.stdout + done.stderr)

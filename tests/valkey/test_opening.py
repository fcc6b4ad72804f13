"""URLs, logins and TLS, and errors that say what to change."""

import re

import pytest

from support.abi import FerryError, captured_log
from support.certs import Authority
from support.kv import MIB, Kv, noise
from support.processes import eventually, free_port
from support.valkey import Valkey


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("valkey://", {}, "bad host or port"),
        ("valkey://user:hush", {}, "bad host or port"),
        ("valkey://:hush@127.0.0.1:0", {}, "bad host or port"),
        ("valkey://:hush@127.0.0.1,,[::1]", {}, "bad host or port"),
        ("redis://::1", {}, "bad host or port"),
        ("redis://:hush@127.0.0.1/kv", {}, "a prefix goes in key_prefix"),
        ("rediss://127.0.0.1?password=hush", {}, "settings go in options"),
        ("valkey://127.0.0.1", {"ttl": "5us"}, "at least 1ms"),
        ("valkey://127.0.0.1", {"password_file": "hush"}, "password_file cannot be read: No such file"),
        ("valkey://127.0.0.1", {"password_file": "f", "password": "hush"}, "cannot be given with password"),
        ("valkey://127.0.0.1", {"ca_bundle": "ca.pem"}, "scheme has TLS"),
        ("valkey://127.0.0.1", {"pasword": "hush"}, "the nearest valid one is 'password'"),
    ],
)
def test_bad_input_is_named(runtime, url, options, message):
    with pytest.raises(FerryError, match=f"INVALID: .*{re.escape(message)}") as refusal:
        Kv(runtime, url, **options)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("login", "advice"),
    [(":hush2@", "password is wrong"), ("nobody:hush/x@", "password is wrong"), ("", "give a password")],
)
def test_a_bad_login_says_so_and_shows_no_secret(runtime, shared_valkey, login, advice):
    with captured_log() as log, Kv(runtime, f"valkey://{login}{shared_valkey.host}") as kv:
        for request in kv.put({"k": noise(MIB)}), kv.ping(), kv.list():
            assert request.wait() == "DENIED" and advice in request.errors[0]
            assert "hush" not in request.errors[0]
    assert "hush" not in "".join(log)


def test_a_password_that_expires_is_read_from_its_file_for_each_connection(runtime, valkey, tmp_path):
    def renew(token, saved_as):
        valkey.call("ACL", "SETUSER", "ferry", "on", "resetpass", f">{token}", "~*", "+@all")
        valkey.call("CLIENT", "KILL", "USER", "ferry")
        file.write_bytes(saved_as)

    file = tmp_path / "token"
    renew("first", b"first\n")
    kv = Kv(runtime, valkey.url, user="ferry", password_file=file, retry_delay="1ms")
    kv.put({"k": b"v"}).ok()
    for saved_as, cause in (b"first", "has expired: correct the user, or password_file"), (b"\n", "the file is empty"):
        renew("second", saved_as)
        assert cause in kv.exists("k").errors[0]
    renew("second", b"\xef\xbb\xbfsecond\r\n")
    assert kv.read("k", 1) == b"v"


def test_the_variable_gives_a_password_where_nothing_else_does(runtime, shared_valkey, valkey, monkeypatch):
    Kv(runtime, valkey.url, user="", password="", password_file="").ping().ok()
    monkeypatch.setenv("FERRY_VALKEY_PASSWORD", shared_valkey.password)
    Kv(runtime, shared_valkey.url, password="").ping().ok()
    assert "the option password" in Kv(runtime, shared_valkey.url, password="other").ping().errors[0]
    assert "FERRY_VALKEY_PASSWORD" in Kv(runtime, valkey.url).ping().errors[0]


def test_a_server_whose_snapshots_fail_is_still_read(runtime, valkey, tmp_path):
    Kv(runtime, valkey.url).put({"k": b"v"}).ok()
    (tmp_path / "valkey" / "dump.rdb").mkdir()
    valkey.call("CONFIG", "SET", "save", "3600 1")
    valkey.call("BGSAVE")
    eventually(lambda: valkey.info("rdb_last_bgsave_status") == "err")
    kv = Kv(runtime, valkey.url)
    for request in kv.put({"new": b"v"}), kv.put({"large": noise(MIB)}), kv.delete("k"):
        assert request.wait() == "IO" and "turn its snapshots" in request.errors[0]
    assert (kv.read("k", 1), kv.keys(), kv.ping().wait()) == (b"v", ["k"], "OK")


def test_a_server_that_repeats_the_password_is_not_quoted(runtime, tmp_path):
    (tmp_path / "no-auth.conf").write_text('rename-command AUTH ""')
    with Valkey(tmp_path, include=tmp_path / "no-auth.conf") as server:
        request = Kv(runtime, server.url, password="hush").ping()
        assert request.wait() == "DENIED" and "hush" not in request.errors[0]


def test_the_documented_acl_is_enough_and_a_narrower_one_is_named(runtime, valkey):
    commands = ["mget", "set", "del", "strlen", "pttl", "touch", "exists", "multi", "exec", "watch", "unwatch", "scan"]
    valkey.call("ACL", "SETUSER", "ferry", "on", ">pw", "~kv/*", *(f"+{name}" for name in commands))
    kv = Kv(runtime, valkey.url, user="ferry", password="pw", key_prefix="kv/")
    kv.ping().ok()
    kv.put({"k": b"abc"}).ok()
    assert (kv.read("k", 3), kv.exists("k").sizes, kv.keys()) == (b"abc", [3], ["k"])
    outside = Kv(runtime, valkey.url, user="ferry", password="pw").put({"k": b"x"})
    assert outside.wait() == "DENIED" and "ACL" in outside.errors[0]
    valkey.call("ACL", "SETUSER", "ferry", "-strlen")
    assert "'strlen'" in kv.list().errors[0]


def test_tls_needs_trust_both_ways(runtime, valkey_tls_store, tmp_path):
    url, options = valkey_tls_store.url, valkey_tls_store.options
    stranger = Authority(tmp_path)
    certificate, key = stranger.issue("stranger")
    without = {name: value for name, value in options.items() if name not in ("cert_file", "key_file")}
    for changed in without, options | {"cert_file": certificate, "key_file": key}:
        # The server's reset can overtake its alert.
        eventually(lambda changed=changed: "set cert_file" in Kv(runtime, url, **changed).ping().errors[0])
    assert "ca_bundle" in Kv(runtime, url, **options | {"ca_bundle": stranger.bundle}).ping().errors[0]
    assert "TLS" in Kv(runtime, url.replace("valkeys", "valkey")).ping().errors[0]


def test_databases_and_prefixes_keep_chunks_apart_also_in_a_shared_tier(runtime, valkey, ram_folder):
    tier = {"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "8MiB"}
    places = [("", ""), ("/1", ""), ("/1", "p")]
    handles = [Kv(runtime, valkey.url + db, key_prefix=prefix, **tier) for db, prefix in places]
    for number, kv in enumerate(handles):
        kv.put({"k": bytes([number])}).ok()
    assert [kv.read("k", 1) for kv in handles] == [b"\0", b"\1", b"\2"]
    assert valkey.call("GET", "k") == b"\0"
    request = Kv(runtime, valkey.url + "/99").ping()
    assert request.wait() == "INVALID" and "database 99" in request.errors[0]


def test_a_full_server_says_what_to_change_and_can_still_be_read(runtime, valkey):
    kv = Kv(runtime, valkey.url)
    kv.put({"old": noise(4 * MIB)}).ok()
    valkey.call("CONFIG", "SET", "maxmemory", 2 * MIB)
    request = kv.put({f"k{i}": noise(size) for i, size in enumerate([10, 10, MIB, MIB, MIB, MIB])})
    assert request.wait() == "BUSY" and all("maxmemory-policy to allkeys-lru" in error for error in request.errors)
    assert (kv.read("old", 4 * MIB), kv.exists("old").wait()) == (noise(4 * MIB), "OK")
    kv.delete("old").ok()


@pytest.mark.parametrize("setting", ["proto-max-bulk-len", "client-query-buffer-limit"])
@pytest.mark.parametrize("size", [2 * MIB, 24 * MIB])
def test_a_chunk_over_the_servers_limit_names_the_setting(runtime, valkey, setting, size):
    valkey.call("CONFIG", "SET", setting, MIB)
    kv = Kv(runtime, valkey.url, retry_delay="1ms")
    request = kv.put({"large": bytes(size), "small": b"abc"})
    assert request.statuses[1] == "OK" and setting in request.errors[0]
    assert kv.keys() == ["small"]


def test_the_primary_is_found_among_the_hosts_before_and_after_a_promotion(runtime, valkey, tmp_path):
    with Valkey(tmp_path / "replica") as replica:
        replica.call("REPLICAOF", "127.0.0.1", valkey.port)
        for server in valkey, replica:
            server.call("ACL", "SETUSER", "ferry", "on", ">pw", "~*", "+@read", "+@write", "+@transaction", "-@admin")
        kv = Kv(runtime, f"valkey://ferry:pw@127.0.0.1:{free_port()},{replica.host},{valkey.host}")
        kv.put({"k": b"abc"}).ok()
        eventually(lambda: replica.info("master_link_status") == "up" and replica.call("GET", "k"))
        valkey.stop()
        replica.call("REPLICAOF", "NO", "ONE")
        eventually(lambda: kv.put({"new": b"x"}).wait() == "OK")
        assert kv.read("k", 3) == b"abc"

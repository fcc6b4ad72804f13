import codecs

import pytest

from support import cluster, mq
from support.abi import FerryError, Runtime
from support.fs import Fs
from support.kv import Kv
from support.tokens import names

CLEAN = "model=org/name\nsalt=a#b=c\nchunk_size=2\n"
TYPED = "# Keys\n\n  model = org/name   # the base\n\t#salt=old\nsalt='a#b=c'\nchunk_size = \"2\" # tokens"


@pytest.fixture
def write(tmp_path):
    def write(content, name="ferry.conf"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", [CLEAN, TYPED])
def test_a_file_as_people_save_it_reads_as_options(write, text, newline, encoding):
    file = write(text.replace("\n", newline).encode(encoding))
    assert names([1, 2, 3, 4], options_file=file) == names([1, 2, 3, 4], model="org/name", salt="a#b=c", chunk_size=2)


def test_direct_options_win_and_later_files_beat_earlier_ones(write):
    files = [write("model=first\nchunk_size=many\nsalt=s\n"), write(b"# caf\xe9\nmodel=second", "more.conf")]
    assert names([1], chunk_size=1, options_file=files) == names([1], chunk_size=1, model="second", salt="s")


def test_a_tier_that_is_given_directly_keeps_its_place(runtime, write):
    file = write("tier.a=mem://a\ntier.b=mem://b\n")
    kv = Kv(runtime, "mem://last", options_file=file, **{"tier.a": "mem://other"})
    kv.put({"key": b"1"}).ok()
    kv.read("key", 1)
    assert runtime.metric("ferry_kv_tier_items_total", tier="a", operation="get", result="ok") == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("hush", "name=value"),
        ("my hush=1", "name=value"),
        ('session_token="hush', "closing quote"),
        ("region=“us-east-1”", "curly"),
        ("region=caf\udce9", "UTF-8"),
        ("options_file=/other", "another"),
        ("max_connection=4", "'max_connections'"),
        ("max_connections=many", "'many'"),
        ("endpoint=ftp://host", "endpoint"),
        ("region=moon base", "region"),
        ("sse=rot13", "sse"),
        ("proxy=socks://host", "proxy"),
        ("ca_bundle=/no/such/file", "/no/such/file"),
        ("tier.ram.max_bytes=8M", "'8M'"),
        ("tier.ram.colour=red", "'colour'"),
        ("tier.disk=cache://relative", "three slashes"),
        ("tier.lone.ttl=1s", "no tier.lone"),
        ("label=", "label"),
    ],
)
def test_a_mistake_names_the_file_and_the_line(runtime, write, line, cause):
    text = f"max_connections=4\r\n\r\n{line}\r\ntier.ram=mem://ram\r\ntimeout=1s\r\n"
    file = write(codecs.BOM_UTF8 + text.encode(errors="surrogateescape"))
    with pytest.raises(FerryError, match="INVALID") as raised:
        Kv(runtime, "s3://anonymous@bucket", options_file=file)
    assert f"{file}, line 3: " in str(raised.value) and cause in str(raised.value) and "hush" not in str(raised.value)


def test_the_line_is_that_of_the_mistake_and_not_of_a_word_in_the_error(runtime, write):
    with pytest.raises(FerryError, match="line 1: option timeout is 'soon'"):
        Kv(runtime, "mem://b", options_file=write("timeout=soon\ntimeout=1s"))
    with pytest.raises(FerryError, match="bucket") as raised:
        Kv(runtime, "s3://bucket:9000", options_file=write("endpoint=http://127.0.0.1:1"))
    assert "option endpoint" in str(raised.value) and "line" not in str(raised.value)


def test_a_direct_mistake_is_not_blamed_on_the_file(runtime, write):
    with pytest.raises(FerryError, match="'soon'") as raised:
        Kv(runtime, "mem://b", options_file=write("timeout=1s\nverify=no"), timeout="soon")
    assert "line" not in str(raised.value)
    with pytest.raises(FerryError, match="/no/such/file.*No such file"):
        Kv(runtime, "mem://b", options_file="/no/such/file")


def test_every_handle_takes_one(runtime, write):
    file = write("\ncolour=red")
    for make in (
        lambda: Runtime(options_file=file),
        lambda: Fs(runtime, "mem://b", options_file=file),
        lambda: mq.Server(runtime, options_file=file),
        lambda: cluster.Cluster.serve(runtime, options_file=file),
    ):
        with pytest.raises(FerryError, match="line 2: unknown"):
            make()

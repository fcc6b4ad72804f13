"""Ferry carries its own libzmq and its own libcrypto (aws-lc). Neither may be mixed up with a host's."""

import os
import re
from pathlib import Path

import pytest

from support import LIBRARY, ROOT, tools
from support.processes import run

ZEROMQ, OPENSSL = "4.3.5", "3.6.5"


@pytest.fixture(scope="module")
def prefix():
    return tools.conda("guest-host", f"zeromq={ZEROMQ}", f"openssl={OPENSSL}")


@pytest.fixture(scope="module")
def finished(prefix, authority, tmp_path_factory):
    """The host's run, with the loader's record of each symbol that it bound."""
    host = tmp_path_factory.mktemp("guest") / "host"
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", f"-I{prefix}/include"]
    flags += [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lzmq", "-lssl", "-lcrypto", "-ldl", "-pthread"]
    run(os.environ.get("CXX", "c++"), Path(__file__).with_name("host.cpp"), "-o", host, *flags)
    done = run(host, LIBRARY, *authority.issue("host"), authority.bundle, env={"LD_DEBUG": "bindings"}, code=None)
    assert done.returncode == 0, [line for line in done.stderr.splitlines() if "binding file" not in line]
    return done


def test_the_host_s_libzmq_and_openssl_talk_to_ferry_s_at_the_same_time(finished):
    assert finished.stdout == f"libzmq {ZEROMQ}, OpenSSL {OPENSSL}\n"


def test_no_symbol_is_bound_between_ferry_and_those_libraries(finished):
    found = re.findall(r"binding file (\S+) \[\d+\] to (\S+) \[\d+\]: \w+ symbol `(\w+)'", finished.stderr)
    bindings = {(Path(user).name.split(".")[0], Path(owner).name.split(".")[0], name) for user, owner, name in found}
    assert {("host", "libzmq", "zmq_send"), ("host", "libssl", "SSL_write"), ("libferry", "libc", "free")} <= bindings
    theirs = {"libzmq", "libssl", "libcrypto", "libsodium"}
    assert not [binding for binding in bindings if binding[0] == "libferry" and binding[1] in theirs]
    assert not [binding for binding in bindings if binding[1] == "libferry" and not binding[2].startswith("ferry_")]

"""Under a container's limits Ferry waits or gives a clear error, and leaves the host alive."""

import re

import pytest

from support.kv import KIB, MIB


@pytest.fixture
def under(guest, on_s3, valkey, tmp_path):
    return lambda kind, amount: guest(
        "every_service", folder=tmp_path, valkey=valkey.url, kind=kind, amount=amount, **on_s3
    )


@pytest.mark.parametrize(("kind", "amount"), [("descriptors", 100), ("threads", 32), ("memory", 4096 * MIB)])
def test_every_service_works_within_a_tight_limit(under, kind, amount):
    assert under(kind, amount) == {}


@pytest.mark.parametrize("left", [0, 4, 6, 7, 8, 9])
def test_a_lack_of_threads_is_named(under, left):
    errors = under("threads", left)
    assert errors and all(re.match("IO: .*thread", error) for error in errors.values()), errors


@pytest.mark.parametrize("left", [0, 12])
def test_a_lack_of_descriptors_is_named(under, left):
    errors = under("descriptors", left)
    assert errors and all("Too many open files" in error for error in errors.values()), errors


def test_a_lack_of_disk_is_named(under):
    errors = under("disk", 32 * KIB)
    assert set(errors) == {"kv on files", "kv on a cache", "models on S3", "models on files", "checkpoints on files"}
    assert all(re.match("IO: .*File too large", error) for error in errors.values()), errors


def test_idle_sockets_make_way_and_leave_the_host_its_share(guest, on_s3):
    assert guest("many_handles", **on_s3) >= 40


@pytest.mark.parametrize("service", ["cluster", "queue"])
def test_peers_cannot_take_the_last_descriptors(guest, service):
    assert guest("many_peers", service=service) >= 8


def test_fetches_that_do_not_fit_fail_and_the_others_finish(guest, tmp_path):
    results = guest("large_fetches", folder=tmp_path)
    assert {status for status, _ in results} == {"OK", "BUSY"}
    assert all("out of memory" in error for status, error in results if status == "BUSY")


def test_a_disk_that_hangs_delays_only_its_own_requests(guest, on_s3, tmp_path):
    assert guest("stuck_disk", folder=tmp_path, **on_s3) == ["OK", "OK", "CANCELLED"]


def test_a_copy_of_many_files_ends_while_their_store_hangs(guest, tmp_path):
    assert guest("stuck_tree", folder=tmp_path) == ["TIMEOUT", "TIMEOUT", "OK"]


def test_a_slow_name_is_looked_up_once(guest, on_s3):
    assert guest("slow_dns", **on_s3) == ["UNAVAILABLE", 1]

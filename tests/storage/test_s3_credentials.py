"""Temporary keys, as a node or a pod with a role has them."""

import os
import pickle
from dataclasses import replace
from datetime import timedelta

import pytest

from raysample.storage import retry
from tests.sources.s3 import new_bucket
from tests.storage import proxy
from tests.storage.credentials import Agent
from tests.storage.forks import in_a_fork
from tests.storage.helpers import list_files

pytestmark = pytest.mark.skipif("RAYSAMPLE_TEST_MINIO" in os.environ, reason="only moto takes any key")


@pytest.fixture
def agent(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    with Agent() as agent:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://127.0.0.1:{agent.server_port}/")
        yield agent
        agent.shutdown()


@pytest.fixture
def front(bucket_with_a_file):
    """A proxy in front of the server."""
    yield (server := proxy.Proxy(bucket_with_a_file.port))
    server.close()


@pytest.fixture
def bucket_with_a_file():
    (bucket := new_bucket()).write("a", b"abcdef")
    return bucket


@pytest.fixture
def files(agent, bucket_with_a_file, front):
    agent.lifetime = timedelta(0)  # So each request needs new keys.
    return list_files(keyless(replace(bucket_with_a_file, port=front.port)))


def keyless(bucket):
    return f"s3://{bucket.name}/a{bucket.options}"


def test_a_worker_is_sent_no_key_and_renews_its_own(agent, files, front):
    def note(request):
        signatures.append(request.headers["Authorization"])
        proxy.passed_on(request)

    signatures = []
    front.faults["GET"] += [note] * 2
    sent = pickle.dumps(files)
    copy = pickle.loads(sent)
    assert (copy.read(0, 0, 2), copy.read(0, 2, 2)) == (b"ab", b"cd")
    assert not any(key.encode() in sent for key in agent.keys)
    assert len({key for key in agent.keys for signature in signatures if key in signature}) == 2


def test_a_read_outlasts_a_failure_to_get_keys(agent, bucket_with_a_file, front, monkeypatch):
    def refuse(request):
        signatures.append(request.headers["Authorization"])
        agent.is_down = False
        proxy.denied(request)

    monkeypatch.setattr(retry, "PAUSES", (0,))
    signatures, agent.is_down = [], True
    front.faults["HEAD"].append(refuse)
    assert list_files(keyless(replace(bucket_with_a_file, port=front.port))).read(0, 2, 2) == b"cd"
    assert signatures == [None]


def test_a_fork_gets_keys(files):
    def check():
        assert files.read(0, 2, 2) == b"cd"

    files.read(0, 0, 2)
    in_a_fork(check)


def test_a_source_may_span_buckets_whose_clients_have_other_keys(agent, bucket_with_a_file):
    (other := new_bucket()).write("a", b"ABCDEF")
    files = list_files([keyless(bucket_with_a_file), keyless(other)])
    assert (files.read(0, 0, 2), files.read(1, 0, 2)) == (b"ab", b"AB")


def test_a_source_may_not_span_servers(agent, bucket_with_a_file, front):
    with pytest.raises(ValueError, match="are on different storage"):
        list_files([keyless(bucket_with_a_file), keyless(replace(bucket_with_a_file, port=front.port))])

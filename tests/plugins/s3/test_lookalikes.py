"""Stores that speak S3's protocol, and ignore, refuse or misread some of it, played by the proxy.

`real_lookalikes.py` runs against real ones.
"""

import json

import numpy as np
import pytest

from tests.support.remote import write
from tests.support.servers import s3
from tests.support.servers.proxy import Proxy, Reply, error_reply
from tffs import checkpoint, errors
from tffs.registry import filesystem_for

CONDITIONS = ("If-Match", "If-None-Match")


def conditions_of(request):
    return [name for name in CONDITIONS if name in request.headers]


def misread_quotes(request):
    """As Ceph does."""
    if '"' in request.headers.get("If-Match", ""):
        return error_reply(412, "PreconditionFailed")


def refuse_conditions(request):
    if request.method != "GET" and conditions_of(request):
        return error_reply(501, "NotImplemented")


@pytest.fixture
def probed_proxy(minio, s3_server):
    with Proxy(s3_server.endpoint) as proxy, s3.pointed_at(proxy.endpoint, probed=True):
        yield proxy


@pytest.mark.parametrize(
    ("quirk", "is_exclusive"),
    [(lambda request: None, True), (misread_quotes, True), (refuse_conditions, False)],
    ids=["none", "quotes", "refusal"],
)
def test_overwrites_and_a_manager_work_by_default(
    s3_server, s3_url, probed_proxy, quirk, is_exclusive
):
    probed_proxy.fault_for = quirk
    manager = checkpoint.CheckpointManager(f"{s3_url}/run", max_to_keep=1)
    for step in range(3):
        checkpoint.save(f"{s3_url}/model", {"step": np.array(step)})
        manager.save(step, {"step": np.array(step)})
    assert checkpoint.load(f"{s3_url}/model")["step"] == 2
    assert checkpoint.load_tree(f"{s3_url}/run")["step"] == 2
    assert len(s3_server.names(s3_url)) == 5
    fs, url = filesystem_for(s3_url), f"{s3_url}/model.index"
    assert fs.capabilities_at(url).exclusive_commits == is_exclusive
    assert len({r.path for r in probed_proxy.requests if ".tffs-" in r.path}) == 1
    for version in (None, '"stale"'):
        with pytest.raises(errors.ConflictError):
            fs.put_if_version(url, b"other", version)
    with pytest.raises(errors.AlreadyExistsError):
        write(fs, url, b"other", exclusive=True)


def test_a_store_that_misreads_quotes_still_refuses_the_loser(s3_server, s3_url, probed_proxy):
    def rival_writes_first(request):
        if request.method == "PUT" and request.path.endswith("/a"):
            s3_server.put(url, b"theirs")
        return misread_quotes(request)

    fs, url = filesystem_for(s3_url), f"{s3_url}/a"
    s3_server.put(url, b"old")
    probed_proxy.fault_for = rival_writes_first
    with pytest.raises(errors.ConflictError):
        fs.put_if_version(url, b"ours", fs.stat(url).version)
    assert s3_server.get(url) == b"theirs"


@pytest.mark.parametrize(
    "ignored", [("PUT", "If-Match"), ("PUT", "If-None-Match"), ("POST", "If-None-Match")], ids=str
)
def test_a_store_that_ignores_one_kind_of_condition_is_found_out(
    s3_server, s3_url, probed_proxy, ignored
):
    def accept(request):
        if request.method == ignored[0] and ignored[1] in request.headers:
            s3_server.put(f"s3:/{request.path}", b"x")
            return Reply(200, b"<Result><ETag>1</ETag></Result>", [("ETag", '"1"')])

    probed_proxy.fault_for = accept
    assert not filesystem_for(s3_url).capabilities_at(f"{s3_url}/a").exclusive_commits
    assert s3_server.names(s3_url) == []


def test_amazon_is_not_probed_and_reading_probes_nothing(
    s3_server, s3_url, probed_proxy, configure
):
    s3_server.put(f"{s3_url}/a", b"data")
    assert filesystem_for(s3_url).read_file(f"{s3_url}/a") == b"data"
    assert {request.method for request in probed_proxy.requests} <= {"GET", "HEAD"}
    fs = configure(
        "s3",
        endpoint_url="https://s3.eu-west-3.amazonaws.com",
        config_kwargs={"proxies": {"https": "http://127.0.0.1:1"}},  # Any request would fail.
    )
    assert fs.capabilities_at(f"{s3_url}/a").exclusive_commits


def test_a_range_that_comes_with_status_200_is_read(s3_server, s3_url, probed_proxy):
    s3_server.put(f"{s3_url}/a", b"0123456789")
    with filesystem_for(s3_url).new_random_access_file(f"{s3_url}/a") as file:
        probed_proxy.fault_for = lambda _: Reply(200, b"45", [("Content-Range", "bytes 4-5/10")])
        assert file.read(4, 2, bulk=True) == b"45"
        with pytest.raises(errors.DataLossError, match="another range"):
            file.read(0, 2, bulk=True)


@pytest.mark.parametrize("off", [False, 0])  # As a variable, `0` is a number.
def test_conditional_writes_can_be_turned_off(s3_url, probed_proxy, configure, off):
    fs, url = configure("s3", conditional_writes=off), f"{s3_url}/a"
    fs.put_if_version(url, b"first", None)
    fs.delete_file(url)
    assert not fs.capabilities_at(url).exclusive_commits
    assert not any(map(conditions_of, probed_proxy.requests))


class WithoutEtags(Proxy):
    """A gateway that gives every object the same ETag, so that any condition on one holds."""

    ETAG = f'"{"0" * 32}-1"'

    def answer(self, request):
        for name in ("Authorization", "If-Match", "x-amz-copy-source-if-match"):
            del request.headers[name]  # The signature covers the conditions.
        reply = super().answer(request)
        if "partNumber" not in request.query:
            headers = [pair for pair in reply.headers if pair[0].lower() != "etag"]
            reply.headers = [*headers, ("ETag", self.ETAG)]
        return reply


@pytest.fixture
def url_without_etags(minio, s3_server, s3_url):
    bucket = s3_url.removeprefix("s3://")
    resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    s3_server.client.put_bucket_policy(Bucket=bucket, Policy=policy)
    with WithoutEtags(s3_server.endpoint) as proxy, s3.pointed_at(proxy.endpoint):
        yield s3_url


def test_a_constant_etag_does_not_vouch_for_a_base(s3_server, url_without_etags):
    base, tensors = f"{url_without_etags}/a", {"w": np.arange(1 << 19)}
    checkpoint.save(base, tensors, base=base)
    s3_server.put(f"{base}.data-00000-of-00001", bytes(tensors["w"].nbytes))
    prefix = checkpoint.save(f"{url_without_etags}/b", tensors, base=base)
    assert np.array_equal(checkpoint.load(prefix)["w"], tensors["w"])


def test_a_constant_etag_does_not_keep_old_blocks(s3_server, url_without_etags):
    url = f"{url_without_etags}/file"
    for content in (b"old", b"new"):
        s3_server.put(url, content * 100_000)
        with filesystem_for(url).open_file(url) as file:
            assert file.read(240_000, 3) == content

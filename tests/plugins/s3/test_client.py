"""S3's settings, limits and quirks."""

import gc
import json
import subprocess
import sys
import threading
import weakref
from datetime import UTC, datetime, timedelta

import fsspec.config
import pytest
import urllib3

from tests.support.remote import full_report, same, write
from tests.support.servers import s3
from tests.support.servers.process import environment
from tests.support.servers.proxy import FAULTS, Proxy, Reply, error_reply, once
from tffs import checkpoint, errors, registry
from tffs.plugins._buckets.uploads import ObjectUpload, PartSizes
from tffs.registry import filesystem_for
from tffs.runtime import buffers
from tffs.runtime.memory import UPLOAD_BUDGET
from tffs.testing.base import noise

HEAD = Reply(200, b"", [("ETag", '"1"'), ("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")])


def stat_headers(proxy):
    """Those of a request that the proxy answers itself."""
    proxy.fault_for = lambda request: HEAD
    filesystem_for("s3://").stat("s3://bucket/a")
    return proxy.requests[-1].headers


def test_importing_and_configuring_the_plugins_loads_no_sdk():
    script = """
import sys, tffs, tffs.plugins.fsspec.adapter
for scheme in ("s3", "gs", "az", "abfs", "http", "https"):
    tffs.registry.filesystem_for(f"{scheme}://")
print(*{"botocore", "s3fs", "gcsfs", "azure", "fsspec", "urllib3", "numpy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


@pytest.mark.parametrize("total", [1, 80 << 30, 500 << 30, 5 << 40])
def test_parts_are_sized_from_the_total(total):
    sizes = PartSizes(total, 10_000)
    count = -(-total // sizes(0))
    assert count <= 10_000
    assert 5 << 20 <= sizes(0) == sizes(count - 1) <= 5 << 30


def test_parts_grow_within_the_memory_budget_when_the_total_is_unknown():
    sizes = PartSizes(None, 10_000)
    assert sum(map(sizes, range(10_000))) > 2 * filesystem_for("s3://").capabilities.max_file_size
    assert 2 * sizes(9_999) <= UPLOAD_BUDGET
    with pytest.raises(errors.ResourceExhaustedError, match="10,000 parts"):
        sizes(10_000)


def test_an_impossible_size_is_refused_before_any_request(s3_url, s3_proxy):
    with pytest.raises(errors.ResourceExhaustedError, match="too many for one object"):
        filesystem_for(s3_url).new_upload(f"{s3_url}/a", 1 << 50)
    assert s3_proxy.requests == []


@pytest.mark.parametrize("failure", ["ours", "a part", "the completion"])
def test_a_failed_upload_leaves_no_parts(s3_server, s3_url, s3_proxy, failure):
    has_part = threading.Event()  # An abort cancels the parts that are not yet sent.
    matches = {
        "ours": lambda request: "partNumber" in request.query and has_part.set(),
        "a part": lambda request: request.query.get("partNumber") == "2",
        "the completion": lambda request: request.method == "POST" and "uploadId" in request.query,
    }
    denied = error_reply(403, "AccessDenied")
    s3_proxy.fault_for = lambda request: denied if matches[failure](request) else None
    with pytest.raises(PermissionError), filesystem_for(s3_url).new_upload(f"{s3_url}/a") as upload:
        upload.write(bytes(17 << 20))
        if failure == "ours":
            assert has_part.wait(30)
            raise PermissionError
    assert any("partNumber" in request.query for request in s3_proxy.requests)
    assert "Uploads" not in s3_server.client.list_multipart_uploads(Bucket=s3_url[5:], Prefix="a")
    assert s3_server.names(s3_url) == []


def test_a_file_collected_on_its_own_sender_is_aborted(s3_url, s3_proxy, monkeypatch):
    appended, aborted, send = threading.Event(), threading.Event(), ObjectUpload.write_part
    files = [filesystem_for(s3_url).new_writable_file(f"{s3_url}/a")]

    def drop_the_file_and_send(*arguments):
        appended.wait(30)
        files.clear()
        gc.collect()
        send(*arguments)

    monkeypatch.setattr(ObjectUpload, "write_part", drop_the_file_and_send)
    s3_proxy.fault_for = lambda request: aborted.set() if request.method == "DELETE" else None
    files[0].append(bytes(9 << 20))
    appended.set()
    assert aborted.wait(30)
    for thread in threading.enumerate():
        if thread.name == "tffs-abort":
            thread.join()


def test_an_error_inside_a_200_reply_to_the_completion_is_retried(s3_server, s3_url, s3_proxy):
    s3_proxy.fault_for = once(
        error_reply(200, "InternalError"), lambda r: r.method == "POST" and "uploadId" in r.query
    )
    write(filesystem_for(s3_url), f"{s3_url}/a", bytes(9 << 20))
    assert len(s3_server.get(f"{s3_url}/a")) == 9 << 20


@pytest.mark.parametrize("size", [1000, 9 << 20])
def test_an_upload_damaged_on_its_way_is_sent_again(minio, s3_server, s3_url, s3_proxy, size):
    def flip_a_byte(request):
        if request.method == "PUT":
            s3_proxy.fault_for = lambda _: None
            request.body = b"\1" + request.body[1:]

    s3_proxy.fault_for = flip_a_byte
    write(filesystem_for(s3_url), f"{s3_url}/a", bytes(size))
    assert same(s3_server.get(f"{s3_url}/a"), bytes(size))


@pytest.mark.parametrize("fault", [*FAULTS, error_reply(400, "BadDigest"), Reply(200)], ids=str)
def test_parts_that_repeat_a_request_survive_each_fault(
    s3_server, s3_url, s3_proxy, configure, fault
):
    data = noise(11 << 20)
    s3_proxy.fault_for = once(fault, lambda request: request.query.get("partNumber") == "2")
    write(configure("s3", timeout=2, part_size=5 << 20, concurrency=1), f"{s3_url}/a", data)
    assert same(s3_server.get(f"{s3_url}/a"), data)
    parts = [request for request in s3_proxy.requests if "partNumber" in request.query]
    assert parts[-1].headers["x-amz-checksum-crc32"] != parts[0].headers["x-amz-checksum-crc32"]
    assert "amz-sdk-request" not in parts[-1].headers  # botocore adds it to those that it builds.


@pytest.mark.parametrize(
    "config",
    [
        {"s3": {"payload_signing_enabled": True}},
        {"request_checksum_calculation": "when_required"},
        {"parameter_validation": True},
    ],
    ids=str,
)
def test_parts_obey_botocores_settings(s3_server, s3_url, s3_proxy, configure, config):
    data = noise(11 << 20)
    fs = configure("s3", config_kwargs=config, part_size=5 << 20, concurrency=1)
    write(fs, f"{s3_url}/a", data)
    assert same(s3_server.get(f"{s3_url}/a"), data)
    assert [r.status for r in s3_proxy.requests if "partNumber" in r.query] == [200] * 3


def test_a_finished_upload_keeps_no_buffer(s3_url, monkeypatch):
    mappings, send = [], ObjectUpload.write_part

    def note_and_send(upload, number, offset, data, last):
        mappings.append(weakref.ref(data.obj))
        send(upload, number, offset, data, last)

    monkeypatch.setattr(ObjectUpload, "write_part", note_and_send)
    monkeypatch.setattr(buffers, "give_back", lambda buffer: None)
    with filesystem_for(s3_url).new_upload(f"{s3_url}/a") as upload:
        upload.write(bytes(17 << 20))
    assert [mapping() for mapping in mappings] == [None] * 3


def test_a_large_copy_goes_in_parts_and_repeats_only_a_failed_one(
    s3_server, s3_url, s3_proxy, monkeypatch
):
    monkeypatch.setattr("tffs.plugins.s3.client._COPY_PART_SIZE", 5 << 20)
    data = noise(11 << 20)
    s3_server.put(f"{s3_url}/a", data)
    s3_proxy.fault_for = once("error", lambda request: request.query.get("partNumber") == "2")
    filesystem_for(s3_url).copy_file(f"{s3_url}/a", f"{s3_url}/b")
    parts = [r.query["partNumber"] for r in s3_proxy.requests if "partNumber" in r.query]
    assert sorted(parts) == ["1", "2", "2", "3"]
    assert same(s3_server.get(f"{s3_url}/b"), data)


def test_a_long_read_is_split_pinned_uncopied_and_keeps_its_connections(
    s3_server, s3_url, s3_proxy, monkeypatch
):
    monkeypatch.setattr(urllib3.HTTPResponse, "readinto", None)
    data, fs = noise(17 << 20), filesystem_for(s3_url)
    s3_server.put(f"{s3_url}/a", data)
    assert same(fs.read_file(f"{s3_url}/a"), data)
    pins = [request.headers["If-Match"] for request in s3_proxy.requests if request.method == "GET"]
    assert pins == [fs.stat(f"{s3_url}/a").version] * 3
    with fs.new_random_access_file(f"{s3_url}/a") as file:
        for offset in range(20):
            file.read(offset, 1, bulk=True)
    assert len({request.client for request in s3_proxy.requests}) <= 3


@pytest.mark.parametrize("fault", [*FAULTS, error_reply(400, "ExpiredToken")], ids=str)
def test_reads_that_share_a_signature_survive_each_fault(
    s3_server, s3_url, s3_proxy, configure, fault
):
    s3_server.put(f"{s3_url}/a", b"0123456789")
    with configure("s3", timeout=0.5).new_random_access_file(f"{s3_url}/a") as file:
        assert [file.read(0, 2, bulk=True), file.read(2, 3, bulk=True)] == [b"01", b"234"]
        assert len({r.headers["amz-sdk-invocation-id"] for r in s3_proxy.requests[1:]}) == 1
        s3_proxy.fault_for = once(fault)
        assert file.read(5, 4, bulk=True) == b"5678"


def test_throttling_by_the_key_service_is_retried(s3_server, s3_url, s3_proxy):
    s3_proxy.fault_for = once(error_reply(400, "KMS.ThrottlingException"))
    write(filesystem_for(s3_url), f"{s3_url}/a", b"data")
    assert s3_server.get(f"{s3_url}/a") == b"data"


def test_a_directory_bucket_is_listed_by_whole_folders(s3_proxy, configure):
    keys = "".join(f"<Contents><Key>d/{name}</Key></Contents>" for name in ("model.index", "log"))
    page = f"<ListBucketResult><IsTruncated>false</IsTruncated>{keys}</ListBucketResult>"
    s3_proxy.fault_for = lambda request: Reply(200, page.encode())
    fs = configure("s3", anon=True)
    assert fs.scan_dir("s3://a--usw2-az1--x-s3/d", "model.") == {"model.index": False}
    assert s3_proxy.requests[-1].query["prefix"] == "d/"


def test_renaming_a_directory_spares_what_no_path_can_name(s3_server, s3_url):
    for name in ("d/a/b", "d/a", "d/c"):
        s3_server.put(f"{s3_url}/{name}", name.encode())
    with pytest.raises(errors.FailedPreconditionError, match="not empty"):
        filesystem_for(s3_url).rename_file(f"{s3_url}/d", f"{s3_url}/e")
    kept = [s3_server.get(f"{s3_url}/{name}") for name in ("d/a/b", "e/a", "e/c")]
    assert kept == [b"d/a/b", b"d/a", b"d/c"]


def test_a_server_that_ignores_if_match_cannot_mix_versions(s3_server, s3_url, s3_proxy):
    s3_server.put(f"{s3_url}/a", b"first")
    with filesystem_for(s3_url).new_random_access_file(f"{s3_url}/a") as file:
        other = Reply(206, b"ot", [("ETag", '"2"'), ("Content-Range", "bytes 0-1/5")])
        s3_proxy.fault_for = once(other)
        with pytest.raises(errors.ReplacedError):
            file.read(0, 2, bulk=True)


def test_listings_go_past_one_page(s3_server, s3_url):
    names = [f"{number:04}" for number in range(1005)]
    s3_server.put_empty(s3_url, [f"d/{name}" for name in names])
    assert sorted(filesystem_for(s3_url).get_children(f"{s3_url}/d")) == names


def test_scan_dir_is_one_narrow_listing(s3_server, s3_url, s3_proxy):
    s3_server.put(f"{s3_url}/d/model.index", b"")
    assert filesystem_for(s3_url).scan_dir(f"{s3_url}/d", "model.") == {"model.index": False}
    [request] = s3_proxy.requests
    assert (request.query["prefix"], request.query["delimiter"]) == ("d/model.", "/")


def test_a_name_that_is_both_object_and_prefix_is_a_file(s3_server, s3_url):
    s3_server.put(f"{s3_url}/a/b", b"inner")
    s3_server.put(f"{s3_url}/a", b"outer")
    fs = filesystem_for(s3_url)
    assert (fs.scan_dir(s3_url), fs.is_directory(f"{s3_url}/a")) == ({"a": False}, False)
    assert fs.read_file(f"{s3_url}/a/b") == b"inner"


@pytest.mark.parametrize("keys", [{"key": s3.KEY}, {"key": "nobody"}, {}], ids=str)
def test_bad_credentials_fail_at_once_and_stay_secret(minio, s3_url, s3_proxy, configure, keys):
    fs = configure("s3", secret="hunter2", **keys)
    with pytest.raises(errors.UnauthenticatedError, match="credentials") as caught:
        fs.exists(f"{s3_url}/a")
    assert "hunter2" not in full_report(caught.value) + repr(fs) + repr(fs.plugin)
    assert len(s3_proxy.requests) <= 2


def test_a_token_with_a_line_break_fails_at_once_and_stays_secret(s3_url, configure):
    fs = configure("s3", key=s3.KEY, secret=s3.SECRET, token="hunter2\n", retry_seconds=0)
    with pytest.raises(errors.InvalidArgumentError, match="line break") as caught:
        fs.exists(f"{s3_url}/a")
    assert "hunter2" not in full_report(caught.value)


@pytest.mark.parametrize("secret", ["hunter2", "a/hunter2"])
def test_keys_in_a_url_are_refused_and_stay_secret(s3_server, secret):
    with pytest.raises(
        errors.InvalidArgumentError, match=r"cannot hold keys|password has"
    ) as caught:
        checkpoint.load(f"s3://key:{secret}@bucket/model")
    assert "hunter2" not in full_report(caught.value)


@pytest.mark.parametrize("size", [8, "8", 8e6, (8 << 20) + 1, 6 << 30])
def test_a_part_size_that_a_store_would_refuse_is_refused(configure, size):
    with pytest.raises(errors.InvalidArgumentError, match="part_size is in bytes"):
        configure("s3", part_size=size)


def test_no_credentials_suggests_anonymous_access(minio, s3_server, s3_url, configure):
    s3_server.put(f"{s3_url}/a", b"public")
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    policy = {
        "Version": "2012-10-17",
        "Statement": [rule | {"Resource": f"arn:aws:s3:::{s3_url[5:]}/*"}],
    }
    s3_server.client.put_bucket_policy(Bucket=s3_url[5:], Policy=json.dumps(policy))
    with environment(["s3"], AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None):
        with pytest.raises(errors.UnauthenticatedError, match="anon=True"):
            filesystem_for(s3_url).read_file(f"{s3_url}/a")
        fs = configure("s3", anon=True)
        assert fs.read_file(f"{s3_url}/a") == b"public"
        with pytest.raises(errors.PermissionDeniedError, match="AccessDenied"):
            write(fs, f"{s3_url}/b", b"data")


def test_the_standard_variables_are_used(s3_proxy):
    with environment(["s3"], AWS_REGION="eu-north-1", AWS_SESSION_TOKEN="temporary"):
        headers = stat_headers(s3_proxy)
    assert "/eu-north-1/s3/" in headers["Authorization"]
    assert headers["X-Amz-Security-Token"] == "temporary"


def test_fsspecs_settings_are_used(s3_proxy, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": "true"})
    assert "Authorization" not in stat_headers(s3_proxy)


@pytest.mark.parametrize("source", [None, "variable", "file"])
def test_fsspec_is_imported_only_for_its_settings_and_s3fs_never(
    s3_url, s3_proxy, tmp_path, source
):
    script = f"""
import sys, tffs.gfile
assert not tffs.gfile.exists("{s3_url}/a")
print(*{{"fsspec", "s3fs", "aiobotocore"}} & set(sys.modules))
"""
    if source == "file":
        (tmp_path / ".config/fsspec").mkdir(parents=True)
        (tmp_path / ".config/fsspec/s3.json").write_text('{"s3": {"requester_pays": true}}')
    variable = "true" if source == "variable" else None
    with environment([], HOME=str(tmp_path), FSSPEC_S3_REQUESTER_PAYS=variable):
        imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert imported == (["fsspec"] if source else [])
    assert ("x-amz-request-payer" in s3_proxy.requests[0].headers) == bool(source)


def test_s3a_goes_to_the_endpoint_that_s3_was_given(s3_server, s3_url, s3_proxy, configure):
    s3_server.put(f"{s3_url}/a", b"data")
    configure("s3", endpoint_url=s3_server.endpoint)
    assert filesystem_for("s3a://").read_file(f"s3a{s3_url[2:]}/a") == b"data"
    assert s3_proxy.requests == []


def test_s3fss_other_names_for_the_keys_are_used(s3_proxy, configure):
    configure("s3", username="someone", password="secret")
    assert "Credential=someone/" in stat_headers(s3_proxy)["Authorization"]
    with pytest.raises(errors.InvalidArgumentError, match="either key or username"):
        configure("s3", key="another").stat("s3://bucket/a")


def test_tensorflows_endpoint_variables_are_used(s3_proxy):
    host = s3_proxy.endpoint.removeprefix("http://")
    variables = {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "S3_ENDPOINT": host, "S3_USE_HTTPS": "0"}
    with environment(["s3"], **variables):
        assert stat_headers(s3_proxy)["Host"] == host


def test_expiring_credentials_are_renewed(s3_proxy, tmp_path, configure):
    keys, config = tmp_path / "keys.json", tmp_path / "config"
    config.write_text(f"[profile renewed]\ncredential_process = cat {keys}\n")
    configure("s3", profile="renewed")
    with environment(["s3"], AWS_CONFIG_FILE=str(config)):
        for key in ("first", "second"):
            soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
            found = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Expiration": soon}
            keys.write_text(json.dumps(found))
            assert f"Credential={key}/" in stat_headers(s3_proxy)["Authorization"]


def test_a_bucket_in_another_region_is_followed_once(s3_proxy):
    moved = Reply(301, b"", [("x-amz-bucket-region", "eu-west-3")])
    s3_proxy.fault_for = lambda r: HEAD if "/eu-west-3/" in r.headers["Authorization"] else moved
    for _ in range(2):
        filesystem_for("s3://").stat("s3://bucket/a")
    assert [request.status for request in s3_proxy.requests] == [301, 200, 200]


def test_proxy_variables_and_virtual_addressing_are_used(s3_proxy, configure):
    style = {"s3": {"addressing_style": "virtual"}}
    configure("s3", endpoint_url="http://localhost:1", config_kwargs=style)
    with environment(["s3"], http_proxy=s3_proxy.endpoint, no_proxy=None, NO_PROXY=None):
        stat_headers(s3_proxy)
    assert s3_proxy.requests[0].target == "http://bucket.localhost:1/a"


def test_additional_parameters_go_to_the_calls_that_take_them(s3_url, s3_proxy, configure):
    extra = {"StorageClass": "REDUCED_REDUNDANCY"}
    fs = configure("s3", s3_additional_kwargs=extra, requester_pays=True)
    write(fs, f"{s3_url}/a", b"data")
    assert fs.read_file(f"{s3_url}/a") == b"data"
    assert s3_proxy.requests[0].headers["x-amz-storage-class"] == "REDUCED_REDUNDANCY"
    assert all(r.headers["x-amz-request-payer"] == "requester" for r in s3_proxy.requests)


def test_tls_is_verified(s3_server, s3_url, certificate):
    data, url = noise(9 << 20), f"{s3_url}/a"
    with Proxy(s3_server.endpoint, certificate.context) as proxy, s3.pointed_at(proxy.endpoint):
        with pytest.raises(errors.FailedPreconditionError, match=r"certificate .* is not trusted"):
            filesystem_for(url).stat(url)
        with environment(["s3"], AWS_CA_BUNDLE=certificate.file):
            write(filesystem_for(url), url, data)
            assert same(filesystem_for(url).read_file(url), data)


def test_an_s3fs_instance_and_its_other_protocol_get_this_plugin(s3_server, s3_url, s3_proxy):
    from s3fs import S3FileSystem

    s3_server.put(f"{s3_url}/a", b"data")
    registry.register_filesystem("mine", S3FileSystem(False, s3_server.endpoint))
    try:
        assert filesystem_for("mine://").read_file(f"mine{s3_url[2:]}/a") == b"data"
        assert filesystem_for("mine://").supports("put_if_version")
        assert s3_proxy.requests == []
        assert filesystem_for("s3a://").stat(f"s3a{s3_url[2:]}/a").version
    finally:
        registry.unregister_filesystem("mine")
        registry.unregister_filesystem("s3a")

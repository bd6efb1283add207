"""Listing a large remote checkpoint fetches little of it, as a proxy before the store counts."""

import re
import shutil

import pytest

import tffs
from tests.checkpoint.formats.test_archives import pack
from tests.checkpoint.formats.test_keras import write_archive, write_hdf5
from tests.support.tools import assert_identical, noise
from tffs import checkpoint

LAYER = {"kernel": noise(1024, 1024), "bias": noise(1024)}
TENSORS = {f"layer_{n}_{kind}": array for n in range(6) for kind, array in LAYER.items()}


def of(format):
    return pytest.importorskip(f"tests.checkpoint.formats.test_{format}")


def write_torch(path, tensors, is_zip=True):
    of("torch").save(of("torch").as_tensors(tensors), path, is_zip)


WRITERS = {
    **dict.fromkeys(["m.safetensors", "m.npz", "bundle"], checkpoint.save),
    "m.pt": write_torch,
    "legacy.pt": lambda path, tensors: write_torch(path, tensors, is_zip=False),
    "dcp": lambda path, tensors: of("dcp").save(of("dcp").as_tensors(tensors), path),
    "m.h5": write_hdf5,
    "m.keras": write_archive,
    "m.msgpack": lambda *args: of("flax").write(*args),
    "orbax": lambda *args: of("orbax").write(*args),
}


@pytest.fixture(scope="module", params=WRITERS)
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    WRITERS[request.param](folder / request.param, TENSORS)
    yield folder / request.param
    shutil.rmtree(folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("archive", [None, "stored.zip", "tar"])
def test_a_remote_listing_fetches_under_two_percent(written, archive, tmp_path, s3_url, s3_proxy):
    folder, url = shutil.copytree(written.parent, tmp_path / "top/run"), f"{s3_url}/run"
    if archive:
        url = f"{s3_url}/{pack(folder, archive).name}/run"
    files = (file for file in folder.parent.rglob("*") if file.is_file())
    sizes = {str(file.relative_to(folder.parent)): file.stat().st_size for file in files}
    for name in sizes:
        tffs.gfile.copy(str(folder.parent / name), f"{s3_url}/{name}")
    shutil.rmtree(folder.parent)
    s3_proxy.requests.clear()
    assert len(checkpoint.describe(f"{url}/{written.name}").tensors) == len(TENSORS)
    fetched = 0
    for request in (one for one in s3_proxy.requests if one.method == "GET"):
        if size := sizes.get(request.target.partition(s3_url.rpartition("/")[2] + "/")[2]):
            first, last = map(int, re.findall(r"\d+", request.headers["range"]))
            fetched += min(last + 1, size) - first
    assert 0 < fetched < 0.02 * sum(sizes.values())
    assert len(s3_proxy.requests) < 40
    assert_identical(checkpoint.load(f"{url}/{written.name}"), TENSORS)

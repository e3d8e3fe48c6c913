import pytest

from tests.support.s3_folder import FolderBuckets


@pytest.fixture(scope="package")
def buckets(tmp_path_factory):
    with FolderBuckets(tmp_path_factory.mktemp("buckets")) as buckets:
        yield buckets


@pytest.fixture
def served(buckets):
    return buckets.new_bucket()

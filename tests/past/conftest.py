import pytest

from tests.past.archives import RELEASES, extract_archive


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def archive_dir(release, tmp_path, phantom_dir):
    return extract_archive(release, tmp_path / "past", phantom_dir)

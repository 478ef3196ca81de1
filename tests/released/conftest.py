import pytest

from tests.released.uses import FIXTURES


@pytest.fixture(scope="module", autouse=True)
def _in_the_fixtures_folder():
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(FIXTURES)
        yield

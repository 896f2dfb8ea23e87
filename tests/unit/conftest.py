"""Unit tests run in this process. One that needs Spark belongs in tests/integration."""

import pytest


@pytest.fixture(scope="module", autouse=True)
def no_spark():
    def started(*_):
        pytest.fail("A unit test started Spark.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("xdeepfm.pipelines.engine.session._new_session", started)
        yield

import pytest
from matplotlib.figure import Figure


@pytest.fixture(scope="module", autouse=True)
def undrawn_plots():
    """The pages' plots are made but not drawn, which would take a third of each cycle."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda *_, **__: None)
        yield

import numpy as np
import pyarrow as pa
from support import read_split

from xdeepfm.pipelines.features import background


def test_it_has_the_features_distributions_and_no_real_row_list_or_vector(clicks):
    arrays = {name: array.joined() for name, array in background.draw(clicks.dataset).items()}
    columns = background.stored_among(arrays)
    drawn = pa.table({key: column.to_arrow() for key, column in columns.items()}).to_pydict()
    real = read_split(clicks.url, "valid").to_pydict()
    assert {len(column) for column in drawn.values()} == {background.ROWS}
    assert not {"label", "weight", "group"} & drawn.keys()

    shares = [np.bincount(own["ids:slot"]) / len(own["ids:slot"]) for own in (drawn, real)]
    np.testing.assert_allclose(*shares, atol=1 / background.ROWS)
    assert abs(np.mean(drawn["value:price"]) - np.mean(real["value:price"])) < 0.05
    for key in ("ids:history", "value:image"):
        assert not [cell for cell in drawn[key] if len(set(cell)) > 2 and cell in real[key]]
    keys = ["ids:user", "ids:item", "value:price"]
    rows = [set(zip(*(own[key] for key in keys), strict=True)) for own in (drawn, real)]
    assert not rows[0] & rows[1]

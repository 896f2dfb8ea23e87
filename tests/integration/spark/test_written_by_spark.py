"""Columns and folders as Spark itself writes them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors
from support import config_of

import xdeepfm
from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.readers.files import list_files

VECTOR = [0.5, 0.0, -2.0]


def test_spark_mls_vectors_in_a_dataframe_and_in_its_parquet(spark, tmp_path):
    forms = [Vectors.dense(VECTOR), Vectors.sparse(3, [1], [4.0]), None]
    frame = spark.createDataFrame(
        [(n % 2, n, forms[n % 3]) for n in range(90)], ["label", "n", "x"]
    )
    frame.write.parquet(str(tmp_path / "log"))
    for name, train in (("frame", frame), ("files", None)):
        config = config_of(
            output=str(tmp_path / name),
            data={"train": str(tmp_path / "log"), "format": "parquet"},
            features={"x": {"kind": "vector"}},
        )
        xdeepfm.preprocess(config, train=train)
        shards = (tmp_path / name).glob("dataset/*/*/*.parquet")
        cells = [pq.read_table(path) for path in shards if path.parent.name != "vocabulary"]
        signs = [tuple(np.sign(cell)) for cell in pa.concat_tables(cells)["value:x"].to_pylist()]
        assert sorted(signs) == [()] * 30 + [(-1, 1, 1)] * 30 + [(1, -1, -1)] * 30


UUID = "0b1c2d3e-0000-4000-8000-123456789abc"


def listed(folder, pattern=""):
    files = list_files([f"{folder}/{pattern}"], "data.train")
    return [file.url.removeprefix(f"{folder}/") for file in files]


def test_a_streaming_querys_folder_is_read_by_its_log(spark, tmp_path):
    source, sink = tmp_path / "in", tmp_path / "out put"
    source.mkdir()
    for number in range(3):
        pq.write_table(pa.table({"x": [number], "dt": [number % 2]}), source / f"{number}.parquet")
    rows = spark.readStream.schema("x long, dt long").option("maxFilesPerTrigger", 1)
    writer = rows.parquet(str(source)).writeStream.partitionBy("dt").trigger(availableNow=True)
    spark.conf.set("spark.sql.streaming.fileSink.log.compactInterval", "2")
    try:
        writer.start(str(sink), "parquet", checkpointLocation=f"{tmp_path}/c").awaitTermination()
    finally:
        spark.conf.unset("spark.sql.streaming.fileSink.log.compactInterval")
    (sink / "_spark_metadata/0").unlink()  # as Spark does, some time after it has been compacted
    pq.write_table(pa.table({"x": [99]}), sink / f"dt=0/part-00000-{UUID}.c000.snappy.parquet")

    def values(pattern):
        return sorted(pq.read_table(sink / path)["x"][0].as_py() for path in listed(sink, pattern))

    assert values("") == values("*/*.parquet") == [0, 1, 2] and values("dt=0") == [0, 2]
    (sink / "_spark_metadata/3").write_text("v2\n")
    with pytest.raises(UserError, match="_spark_metadata/3 cannot be read as a streaming"):
        listed(sink)

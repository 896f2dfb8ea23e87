from xdeepfm.pipelines.readers.arrow_types import SPARK_VECTOR as SPARK_VECTOR, flattened as flattened, flat_names as flat_names, is_spark_vector as is_spark_vector  # noqa

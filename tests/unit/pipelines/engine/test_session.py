from xdeepfm.pipelines.engine.session import JobNeeds


def test_a_job_with_many_features_asks_for_memory_unless_the_user_has():
    assert JobNeeds(features=39).properties({}) == {}
    asked = JobNeeds(features=2000).properties({"spark.executor.cores": "2"})
    assert asked == {"spark.executor.memoryOverhead": "3004m"}
    assert JobNeeds(features=2000).properties({"spark.executor.memoryOverhead": "1g"}) == {}

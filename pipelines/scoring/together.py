from xdeepfm.pipelines.scoring.compare import CommonTasks, main_logits, score_together  # noqa: F401

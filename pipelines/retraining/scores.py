from xdeepfm.pipelines.retraining.measurement import compare_on_day

score_rows = compare_on_day

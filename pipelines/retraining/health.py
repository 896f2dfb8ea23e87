from xdeepfm.pipelines.retraining.measurement import check_day

examine = check_day

from xdeepfm.pipelines.retraining.versions import rollback as rollback

from xdeepfm.pipelines.engine.session import JobNeeds as JobNeeds

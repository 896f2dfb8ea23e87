from xdeepfm.pipelines.engine.spark import sql_options as sql_options

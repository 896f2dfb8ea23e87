from xdeepfm.pipelines.sources.sql.syntax import overridden_options as overridden_options

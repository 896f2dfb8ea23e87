from xdeepfm.pipelines.scoring.server.reloading import CurrentModel, ServedModel  # noqa: F401

from xdeepfm.pipelines.scoring.server.app import listen, serve  # noqa: F401

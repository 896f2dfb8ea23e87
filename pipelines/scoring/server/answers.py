from xdeepfm.pipelines.scoring.server.endpoints import rank, score  # noqa: F401

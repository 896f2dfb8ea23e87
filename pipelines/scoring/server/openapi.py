from xdeepfm.pipelines.scoring.server.endpoints import describe_api as describe  # noqa: F401

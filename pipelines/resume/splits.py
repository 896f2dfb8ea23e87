from xdeepfm.pipelines.resume.datasets import with_stored_split as with_stored_split

__all__ = ["with_stored_split"]

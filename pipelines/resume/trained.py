from xdeepfm.pipelines.resume.warm_start import TrainedModel as TrainedModel

__all__ = ["TrainedModel"]

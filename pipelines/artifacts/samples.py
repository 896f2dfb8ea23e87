from xdeepfm.pipelines.artifacts.versions import SKETCH_SIZE as SIZE
from xdeepfm.pipelines.artifacts.versions import ValueSketch as ValueSample
from xdeepfm.pipelines.artifacts.versions import read_sketches as read_samples
from xdeepfm.pipelines.artifacts.versions import write_sketches as write_samples

__all__ = ["SIZE", "ValueSample", "read_samples", "write_samples"]

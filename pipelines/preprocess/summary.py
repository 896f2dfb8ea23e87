from xdeepfm.pipelines.preprocess.counting import SummaryTree as SummaryTree

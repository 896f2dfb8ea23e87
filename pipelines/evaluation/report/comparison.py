from xdeepfm.pipelines.evaluation.comparison import format_comparison

as_text = format_comparison

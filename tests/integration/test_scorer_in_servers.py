"""A `Scorer` in forked and spawned processes, and where there is no compiler."""

import sys

from support import command, environment

from xdeepfm.pipelines.scoring.onnx import write_onnx

IN_CHILDREN = """
import csv, multiprocessing, sys
import numpy as np
from xdeepfm import Scorer

def check(scorer, rows, expected):
    np.testing.assert_allclose(scorer.score(rows), expected, atol=1e-6)

if __name__ == "__main__":
    rows = 8 * list(csv.DictReader(open(sys.argv[2])))
    scorers = Scorer(sys.argv[1]), Scorer(sys.argv[1], onnx=sys.argv[3])
    for method, scorer in (("fork", scorers[0]), ("fork", scorers[1]), ("spawn", scorers[0])):
        given = scorer, rows, scorer.score(rows)
        child = multiprocessing.get_context(method).Process(target=check, args=given, daemon=True)
        child.start()
        child.join(90)
        print(method, child.exitcode)
"""


def test_it_survives_fork_and_spawn_once_its_threads_have_run(trained, clicks, tmp_path):
    write_onnx(str(trained), str(tmp_path / "m.onnx"))
    (tmp_path / "script.py").write_text(IN_CHILDREN)
    words = tmp_path / "script.py", trained, clicks.test, tmp_path / "m.onnx"
    done = command(sys.executable, *words, env=environment(OMP_NUM_THREADS="2"))
    assert done.stdout == "fork 0\nfork 0\nspawn 0\n"


def test_a_built_kernel_needs_no_compiler_and_its_lack_is_said_once(trained, tmp_path):
    script = f"from xdeepfm import Scorer; Scorer('{trained}'); Scorer('{trained}')"

    def warnings(**variables):
        env = environment(XDG_CACHE_HOME=str(tmp_path), **variables)
        return command(sys.executable, "-c", script, env=env).stderr.count("no C compiler")

    assert [warnings(PATH=""), warnings(), warnings(PATH="")] == [1, 0, 0]


WORDS = ["8", "8.0", "1.5", "1,0", "1e+3", "True", "t", "null", "NA", "[a]", "[1, 2]", " a", "a\n"]
WORDS += [
    "a|b",
    "a||7",
    "a:2",
    "",
    "é",
    "e\u0301",
    "a\u00a0b",
    "a\0",
    "\ud800",
    "2024-03-05T14:07:00",
]

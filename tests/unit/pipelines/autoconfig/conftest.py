import pytest

import xdeepfm
from xdeepfm.jobs import cli


@pytest.fixture
def init(tmp_path, capfd, monkeypatch):
    """Runs `init` on data frames, and returns the config and its text, or the error."""
    monkeypatch.chdir(tmp_path)

    def run(log, *words, header=True, **tables):
        for name, frame in {"log": log, **tables}.items():
            frame.to_csv(f"{name}.csv", index=False, header=header)
        joins = [word for name in tables for word in ("--join", f"{name}.csv")]
        label = ["--label", "click"] if header else ["--no-header", "--label", "c1"]
        capfd.readouterr()
        status = cli.main(["init", "log.csv", *label, *joins, *words])
        text, error = capfd.readouterr()
        if status:
            assert status == 2
            return error
        (tmp_path / "my.yaml").write_text(text)
        return xdeepfm.load_config("my.yaml"), text

    return run

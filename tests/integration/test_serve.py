"""`xdeepfm serve`, as a process on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pyarrow.parquet as pq
import pytest
import yaml
from rigs.processes import descendants
from rigs.server import Client, add_version, samples, server, under_promotions
from support import ROOT, command, program, read_csv, wait_until

from xdeepfm import Scorer
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.scoring.server.endpoints import MAX_ROWS
from xdeepfm.pipelines.training.export import export

TOKEN, CONTEXT = "a-token-for-the-tests", ["user", "history", "time"]


@pytest.fixture(scope="module")
def rows(clicks):
    return read_csv(clicks.test)


@pytest.fixture(scope="module")
def ranking(rows):
    candidates = [{k: v for k, v in row.items() if k not in CONTEXT} for row in rows[:40]]
    return {"context": {key: rows[0][key] for key in CONTEXT}, "candidates": candidates, "top_k": 5}


@pytest.fixture(scope="module")
def served(trained, tmp_path_factory):
    output = tmp_path_factory.mktemp("served") / "ads"
    add_version(output, "first", trained)
    Registry(str(output)).make_current("first")
    words = "--max-body=0.5", "--max-requests=2"
    with server(output, *words, XDEEPFM_TOKEN=TOKEN) as (_, port):
        yield SimpleNamespace(port=port, log=output.with_suffix(".log"))


@pytest.fixture
def client(served):
    return Client(served.port, TOKEN)


def by_column(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def begun(port, start=b"", length=1000):
    """A client whose request has only the start of its body. With no length it is chunked."""
    client = Client(port)
    client.connection.putrequest("POST", "/score")
    client.connection.putheader("Authorization", f"Bearer {TOKEN}")
    size = ("Content-Length", str(length)) if length else ("Transfer-Encoding", "chunked")
    client.connection.putheader(*size)
    client.connection.endheaders(start if length else b"%x\r\n%b\r\n" % (len(start), start))
    return client


def test_it_answers_as_the_scorer_does_and_as_it_says(client, trained, rows, ranking):
    scorer, described = Scorer(trained), client.ask("/openapi.json")[1]
    _, scored = client.ask("/score", {"rows": rows})
    assert scored == {"version": "first", "probability": pytest.approx(scorer.score(rows))}
    _, ranked = client.ask("/rank", ranking)
    assert ranked["ranking"] == [pytest.approx(each._asdict()) for each in scorer.rank(**ranking)]
    blending = ranking | {"blend": {"probability": 2}}
    _, blended = client.ask("/rank", blending)
    assert blended["ranking"][0]["score"] == pytest.approx(2 * ranked["ranking"][0]["probability"])
    assert client.ask("/score", {"rows": []})[1]["probability"] == []

    def check(value, part):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": described["components"]})

    in_columns = ranking | {"candidates": by_column(ranking["candidates"])}
    assert client.ask("/rank", in_columns)[1] == ranked
    assert client.ask("/score", {"rows": by_column(rows)})[1] == scored
    exchanges = [({"rows": rows[:9]}, scored), (ranking, ranked), (blending, blended)]
    exchanges += [({"rows": by_column(rows[:9])}, scored), (in_columns, ranked)]
    for request, answer in exchanges:
        operation = described["paths"]["/score" if "rows" in request else "/rank"]["post"]
        check(request, operation["requestBody"])
        check(answer, operation["responses"]["200"])
    assert described["components"]["schemas"]["Row"]["required"] == scorer.columns
    limits = re.findall(r'"maxItems": (\d+)', json.dumps(described))
    assert set(limits) == {str(MAX_ROWS), "39"}
    (explained,) = client.ask("/explain", {"rows": rows[:1]})[1]["explanations"]
    expected = scorer.explain(rows[:1])[0]["predictions"]["probability"]["shares"]
    assert explained["predictions"]["probability"]["shares"] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(jsonschema.ValidationError):
        check(
            {"rows": [rows[0] | {"price": [1]}]},
            described["paths"]["/score"]["post"]["requestBody"],
        )


def test_a_bad_request_is_named(client, served, rows, ranking):
    row, candidates = rows[0], ranking["candidates"]
    slip = {key.replace("slot", "solt"): value for key, value in row.items()}
    dear = [*candidates[:3], candidates[3] | {"price": "dear"}]
    for path, body, status, message in (
        ("/score", {"rows": [row, row | {"price": "dear"}]}, 422, "row 1, column 'price'"),
        ("/score", {"rows": [row | {"item": [["a"]]}]}, 422, "row 0, column 'item'"),
        ("/score", {"rows": [row | {"image": [1, 2]}]}, 422, "row 0, column 'image'"),
        ("/score", {"rows": [row | {"time": "soon\ud800"}]}, 422, "row 0, column 'time'"),
        ("/score", {"rows": [slip]}, 422, "no column 'slot'"),
        ("/score", {"rows": [row, 7]}, 422, "Row 1 of rows"),
        ("/score", {"row": [row]}, 422, "Did you mean 'rows'"),
        ("/score", {"rows": row}, 422, "needs 'rows'"),
        ("/score", {"rows": by_column(rows) | {"slot": []}}, 422, "differ in length"),
        ("/score", {"rows": {"slot": 10_001 * [0]}}, 422, "limit is 10,000"),
        ("/score", {"rows": [{}] * 10_001}, 422, "limit is 10,000"),
        ("/score", {"rows": [{str(n): 0} for n in range(5001)]}, 422, "over 5,000 columns"),
        (
            "/rank",
            ranking | {"candidates": dear},
            422,
            "'candidates' cannot be read. In row 3, col",
        ),
        ("/explain", {"rows": rows[:40]}, 422, "limit is 39"),
        ("/rank", ranking | {"top_k": "3"}, 422, "top_k"),
        ("/rank", ranking | {"context": []}, 422, "context must be"),
        ("/rank", ranking | {"blend": {"like": 1}}, 422, "no task 'like'"),
        ("/rank", ranking | {"blend": {"probability": 10**400}}, 422, "must be a number"),
        ("/score", [row], 400, "must be a JSON object"),
        ("/score", b'{"rows": [', 400, "line 1 column 11"),
        ("/score", "{}".encode("utf-16"), 400, "UTF-8"),
        ("/score", None, 405, "Not Allowed"),
        ("/scores", {}, 404, "Not Found"),
    ):
        found, answer = client.ask(path, body)
        assert found == status and message in answer["error"], answer
    assert "Traceback" not in served.log.read_text()


def test_a_large_or_deep_body_is_refused_before_it_has_come(served):
    assert begun(served.port, length=500_001).answer()[0] == 413
    assert begun(served.port, b" " * 500_001, length=None).answer()[0] == 413
    status, answer = begun(served.port, b'{"rows": ' + b"[" * 20).answer()
    assert status == 400 and "nested over 20" in answer["error"]
    status, answer = begun(served.port, b'{"rows": [' + b"[]," * 31_250, 400_000).answer()
    assert status == 413 and "31,250 objects and arrays" in answer["error"]
    with_cookie = Client(served.port)
    with_cookie.headers["Cookie"] = "a" * 32_000_000
    assert with_cookie.ask("/health")[0] == 431


def test_overload_gets_503_and_passes(client, served, rows):
    def in_flight():
        return samples(client)["xdeepfm_requests_in_flight",]

    slow = [begun(served.port), begun(served.port)]
    wait_until(lambda: in_flight() == 2)
    assert client.ask("/score", {"rows": rows[:1]})[0] == 503 and client.ask("/ready")[0] == 200
    for each in slow:
        each.connection.close()
    wait_until(lambda: in_flight() == 0)
    assert client.ask("/score", {"rows": rows[:1]})[0] == 200


def test_all_but_the_probes_need_the_token(served):
    for token in (None, "other", "é"):
        stranger = Client(served.port, token)
        for path, body in {
            "/score": {},
            "/rank": {},
            "/metrics": None,
            "/openapi.json": None,
        }.items():
            assert stranger.ask(path, body)[0] == 401
        assert stranger.ask("/health")[0] == stranger.ask("/ready")[0] == 200
    shown = served.log.read_text()
    assert "http://127.0.0.1:" in shown and TOKEN not in shown


def test_metrics_count_each_features_unknown_values(client, rows):
    before = samples(client)
    for item in ("never seen", "nor this", None, rows[0]["item"]):
        client.ask("/score", {"rows": [rows[0] | {"item": item}]})
    after = samples(client)
    own = {
        key: (f"xdeepfm_feature_{key}_total", "item", "first")
        for key in ("unknown", "missing", "values")
    }
    assert [after[key] - before[key] for key in own.values()] == [2, 1, 4]
    rate = after["xdeepfm_feature_unknown_rate", "item", "first"]
    assert rate == after[own["unknown"]] / after[own["values"]]
    answered = "xdeepfm_requests_total", "score", "200"
    assert after[answered] - before.get(answered, 0) == 4


def mapped_copies(pid):
    """Counts the unnamed files that a process has mapped, which are a model's."""
    return Path(f"/proc/{pid}/maps").read_text().count("/#")


def test_it_waits_follows_keeps_a_good_model_and_drains(
    trained, train_here, ranking, rows, tmp_path
):
    export(train_here(tmp_path / "other", "seed=1", "train.epochs=1")[0])
    output = tmp_path / "ads"
    registry = Registry(str(output))
    with server(output, "--wait", "--poll=0.05", "--workers=2") as (child, port):
        client = Client(port)
        assert client.ask("/health")[0] == 200
        assert client.ask("/ready")[0] == client.ask("/rank", ranking)[0] == 503
        add_version(output, "a", trained)
        add_version(output, "b", tmp_path / "other")
        registry.make_current("a")
        other = Client(port)  # which the second worker gets
        wait_until(lambda: client.ask("/ready")[0] == other.ask("/ready")[0] == 200)
        copies = list(map(mapped_copies, descendants(child.pid)))
        found = under_promotions(output, port, ranking, 6)
        assert set(found) == {"a", "b"} and min(copies) > 0
        wait_until(lambda: list(map(mapped_copies, descendants(child.pid))) == copies, 30)

        add_version(output, "broken", trained)
        tables = next((output / "versions/broken").rglob("tables.safetensors"))
        tables.write_bytes(b"\xff" * tables.stat().st_size)
        registry.make_current("broken")
        wait_until(lambda: samples(client)["xdeepfm_serving_load_failing",])
        wait_until(lambda: output.with_suffix(".log").read_text().count("Version a stays") == 2)
        assert client.ask("/rank", ranking)[1]["version"] == "a"
        registry.make_current("b", is_rollback=True)
        wait_until(lambda: client.ask("/ready")[1] == {"version": "b"})

        body = json.dumps({"rows": rows[:2]}).encode()
        slow = begun(port, body[:9], len(body))
        wait_until(lambda: samples(client)["xdeepfm_requests_in_flight",])
        child.send_signal(signal.SIGTERM)
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)))
        slow.connection.send(body[9:])
        assert len(slow.answer()[1]["probability"]) == 2 and child.wait(30) == 0
    shown = output.with_suffix(".log").read_text()
    assert shown.count("Version a stays") == 2 and "Traceback" not in shown


def test_workers_share_connections_and_metrics_and_are_replaced(trained, rows, tmp_path):
    def answered(client):
        found = samples(client)
        assert found["xdeepfm_serving_info", version] == 1
        rows_counted = found["xdeepfm_feature_rows_total", "item", version]
        return found["xdeepfm_requests_total", "score", "200"], rows_counted

    (output := tmp_path / "run").symlink_to(trained)
    with server(output, "--workers=2") as (child, port):
        clients, workers = [Client(port) for _ in range(4)], descendants(child.pid)
        for client in 3 * clients:
            version = client.ask("/score", {"rows": rows[:2]})[1]["version"]
        assert len(workers) == 2 and len({len(os.listdir(f"/proc/{w}/fd")) for w in workers}) == 1
        wait_until(lambda: answered(clients[0]) == answered(clients[1]) == (12, 24))

        os.kill(workers[0], signal.SIGKILL)
        wait_until(lambda: "was killed by SIGKILL" in output.with_suffix(".log").read_text())
        assert Client(port).ask("/score", {"rows": rows[:2]})[0] == 200
        wait_until(lambda: answered(Client(port)) == (13, 14), 60)  # a new worker's rows restart
        replaced = descendants(child.pid)
        assert len(replaced) == 2 and workers[0] not in replaced

        child.kill()
        wait_until(lambda: not any(map(is_running, replaced)), 60)


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def test_a_log_and_a_shadow_watch_the_requests_and_delay_none(
    trained, train_here, rows, ranking, tmp_path
):
    def counted(name, *labels):
        return samples(client).get((f"xdeepfm_{name}", *labels), 0)

    export(train_here(tmp_path / "other", "seed=1", "train.epochs=1")[0])
    (output := tmp_path / "run").symlink_to(trained)
    words = f"--log-requests={tmp_path}/requests", f"--shadow={tmp_path}/other"
    with server(output, *words, "--log-share=1", "--shadow-share=1") as (child, port):
        client = Client(port)
        scored, made_up = client.ask("/score", {"rows": rows})[1], client.request_id
        client.headers["X-Request-Id"] = "=ours"
        ranked = client.ask("/rank", ranking)[1]["ranking"]
        wait_until(lambda: counted("shadow_requests_total", "scored") == 2)
        both = [*rows, *(ranking["context"] | each for each in ranking["candidates"])]
        ours, theirs = (Scorer(run).score(both) for run in (trained, tmp_path / "other"))
        assert counted("shadow_difference_count") == len(both)
        assert counted("shadow_difference_sum") == pytest.approx(abs(ours - theirs).sum(), 1e-4)
        assert counted("shadow_probability_total", "shadow") == pytest.approx(theirs.sum(), 1e-5)
        is_same = ours[len(rows) :].argmax() == theirs[len(rows) :].argmax()
        assert counted("shadow_rankings_total", "same" if is_same else "other") == 1
        checking = [program("promtool"), "check", "metrics"]
        subprocess.run(checking, input=client.ask("/metrics")[1], text=True, check=True)

        # While the two take nothing, every request is still answered, and the excess is dropped.
        watchers = descendants(child.pid)[:2]
        for pid in watchers:
            os.kill(pid, signal.SIGSTOP)
        client.headers["X-Request-Id"], sent = "filler", 0
        filler = json.dumps({"rows": rows[:1]}).encode().ljust(2_000_000)
        while not counted("log_requests_total", "dropped"):
            assert client.ask("/score", filler)[0] == 200 and (sent := sent + 1) < 200
        dropped = counted("log_requests_total", "dropped")
        for pid in watchers:
            os.kill(pid, signal.SIGCONT)
        child.terminate()
        assert child.wait(60) == 0

    files = sorted((tmp_path / "requests").glob("*/*/*.parquet"))
    logged = [row for file in files for row in pq.read_table(file).to_pylist()]
    assert len(logged) == len(both) + sent - dropped
    first, second = ([r for r in logged if r["served_request"] == id] for id in (made_up, "=ours"))
    assert [row["served_probability"] for row in first] == scored["probability"]
    assert [{key: row[key] or "" for key in rows[0]} for row in first] == rows
    best = sorted((row["served_rank"], row["served_row"]) for row in second if row["served_rank"])
    assert [row for _, row in best] == [each["candidate"] for each in ranked]
    assert "Traceback" not in output.with_suffix(".log").read_text()


def test_the_alerts_fire_when_they_should_and_read_metrics_that_exist():
    folder = ROOT / "deploy/prometheus"
    command(program("promtool"), "test", "rules", folder / "alerts_test.yaml")
    rules = (folder / "alerts.yaml").read_text()
    tested = (folder / "alerts_test.yaml").read_text()
    assert all(f"alertname: {name}\n" in tested for name in re.findall(r"alert: (\w+)", rules))
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("scoring", "retraining"))
    assert all(f"`{name}`" in manual for name in re.findall(r"xdeepfm_(\w+)", rules))


def test_a_server_that_cannot_start_says_why(trained, tmp_path, capfd, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, message in (
            ([tmp_path, "--port=0"], "no finished model"),
            ([trained, "--port", taken.getsockname()[1]], "Cannot listen"),
            ([trained, "--max-requests=0"], "--max-requests cannot be 0"),
            ([trained, "--workers=0"], "--workers must be from 1"),
            ([trained, "--log-share=0.5"], "--log-share needs --log-requests"),
            ([trained, f"--shadow={trained}", "--shadow-share=5"], "at most 1"),
            ([trained, "--port=0", f"--shadow={tmp_path}"], "no finished model"),
            ([trained, "--port=0", f"--log-requests={trained}/config.yaml"], "config.yaml"),
        ):
            assert cli.main(["serve", *map(str, words)]) == 2 and message in capfd.readouterr().err
    monkeypatch.setenv("XDEEPFM_TOKEN", "")
    assert cli.main(["serve", str(trained)]) == 2 and "is empty" in capfd.readouterr().err


def test_the_manifest_names_the_servers_own_flags_and_port():
    deployment, *_ = yaml.safe_load_all((ROOT / "deploy/kubernetes/serve.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    arguments = cli.parse(container["command"][1:])
    assert arguments.wait and arguments.port == container["ports"][0]["containerPort"]

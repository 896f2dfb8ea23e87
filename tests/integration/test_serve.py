"""`xdeepfm serve`, as a process on loopback."""

import json
import re
import signal
import socket
from types import SimpleNamespace

import jsonschema
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from rigs.server import Client, add_version, server, under_promotions
from support import ROOT, read_csv, wait_until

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


def begun(port, start=b"", length=1000):
    """A client whose request has only the start of its body. With no length it is chunked."""
    client = Client(port)
    client.connection.putrequest("POST", "/score")
    client.connection.putheader("Authorization", f"Bearer {TOKEN}")
    size = ("Content-Length", str(length)) if length else ("Transfer-Encoding", "chunked")
    client.connection.putheader(*size)
    client.connection.endheaders(start if length else b"%x\r\n%b\r\n" % (len(start), start))
    return client


def samples(client):
    families = text_string_to_metric_families(client.ask("/metrics")[1])
    return {
        (sample.name, *(v for _, v in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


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

    exchanges = [({"rows": rows[:9]}, scored), (ranking, ranked), (blending, blended)]
    for request, answer in exchanges:
        operation = described["paths"]["/score" if "rows" in request else "/rank"]["post"]
        check(request, operation["requestBody"])
        check(answer, operation["responses"]["200"])
    assert described["components"]["schemas"]["Row"]["required"] == scorer.columns
    limits = re.findall(r'"maxItems": (\d+)', json.dumps(described))
    assert limits == [str(MAX_ROWS), str(MAX_ROWS), "39"]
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


def test_it_waits_follows_keeps_a_good_model_and_drains(
    trained, train_here, ranking, rows, tmp_path
):
    export(train_here(tmp_path / "other", "seed=1", "train.epochs=1")[0])
    output = tmp_path / "ads"
    registry = Registry(str(output))
    with server(output, "--wait", "--poll=0.05") as (child, port):
        client = Client(port)
        assert client.ask("/health")[0] == 200
        assert client.ask("/ready")[0] == client.ask("/rank", ranking)[0] == 503
        add_version(output, "a", trained)
        add_version(output, "b", tmp_path / "other")
        registry.make_current("a")
        wait_until(lambda: client.ask("/ready")[0] == 200)
        found = under_promotions(output, port, ranking, 6)
        assert set(found) == {"a", "b"}

        add_version(output, "broken", trained)
        tables = next((output / "versions/broken").rglob("tables.safetensors"))
        tables.write_bytes(b"\xff" * tables.stat().st_size)
        registry.make_current("broken")
        wait_until(lambda: samples(client)["xdeepfm_serving_load_failing",])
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
    assert shown.count("Version a stays") == 1 and "Traceback" not in shown


def test_a_server_that_cannot_start_says_why(trained, tmp_path, capfd, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, message in (
            ([tmp_path], "no finished model"),
            ([trained, "--port", taken.getsockname()[1]], "Cannot listen"),
            ([trained, "--max-requests=0"], "--max-requests cannot be 0"),
        ):
            assert cli.main(["serve", *map(str, words)]) == 2 and message in capfd.readouterr().err
    monkeypatch.setenv("XDEEPFM_TOKEN", "")
    assert cli.main(["serve", str(trained)]) == 2 and "is empty" in capfd.readouterr().err


def test_the_manifest_names_the_servers_own_flags_and_port():
    deployment, *_ = yaml.safe_load_all((ROOT / "deploy/kubernetes/serve.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    arguments = cli.parse(container["command"][1:])
    assert arguments.wait and arguments.port == container["ports"][0]["containerPort"]

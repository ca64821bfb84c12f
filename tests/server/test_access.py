"""Who gets in, and what can go wrong at the start."""

import socket

import pytest

from mlx_hyds import cli
from mlx_hyds.tools.demo import SAMPLES
from tests.server.serving import serving, user

BODY = {"messages": user("Hi")}
PAGE = "http://page.test"


def status(served, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    generated = served.post("/v1/chat/completions", BODY, headers=headers)
    assert served.http.get("/v1/models", headers=headers).status_code == generated.status_code
    return generated.status_code


def preflight(served, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    response = served.http.options("/v1/messages", headers={"Origin": origin, **asked})
    return response.headers.get("access-control-allow-origin")


def test_a_web_page_can_neither_generate_nor_read(served):
    assert served.server.listener.getsockname()[0] == "127.0.0.1"
    for origin in (PAGE, "null", "http://localhost:3000"):
        assert (status(served, origin=origin), preflight(served, origin)) == (403, None)
    for host in ("page.test:8080", "localhost.page.test", "127.0.0.1.page.test", "[::1", ""):
        assert status(served, host=host) == 403
    assert served.engine.tickets.empty()


@pytest.mark.parametrize("host", ["LocalHost:1", "[::1]:80", "0.0.0.0", "host.docker.internal:80"])
def test_programs_on_this_machine_get_in(served, host):
    assert status(served, host=host) == 200


def test_a_named_page_gets_in(served):
    with serving(
        "x", "--allowed-origins", f"http://a.test, {PAGE}/", engine=served.engine
    ) as open_:
        assert (status(open_, origin=PAGE), preflight(open_, PAGE)) == (200, PAGE)
        assert status(open_, origin="http://other.test") == 403


def test_a_key_takes_the_place_of_the_host_check(served):
    with serving("x", "--api-key", "secret", engine=served.engine) as locked:
        assert status(locked, authorization="Bearer secret", host="studio.test") == 200
        assert status(locked, x_api_key="secret") == 200
        assert status(locked, x_api_key="secret", origin=PAGE) == 403
        for wrong in ({}, {"authorization": "Bearer secre"}, {"x_api_key": "é".encode()}):
            assert status(locked, **wrong) == 401
        assert locked.post("/v1/messages", BODY).json()["error"]["type"] == "authentication_error"
        assert locked.http.get("/health").json() == {"status": "ok"}


def test_the_models_path_is_never_shown(served):
    served.engine.say(OSError(f"cannot read {SAMPLES}"))
    failed = served.post("/v1/chat/completions", BODY)
    assert (failed.status_code, failed.json()["error"]["type"]) == (500, "server_error")
    streamed = served.post("/v1/chat/completions", {**BODY, "stream": True})
    for response in (failed, streamed, served.http.get("/v1/models")):
        assert str(SAMPLES) not in response.text


def test_failures_to_start_are_one_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    def fails(*options):
        assert cli.main(["serve", "--model", str(tmp_path), "--port", "0", *options]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert "no config.json" in fails()
    assert "top_p must be" in fails("--top-p", "2")
    assert "set --api-key" in fails("--host", "0.0.0.0")
    assert "not empty" in fails("--api-key", "")
    assert "cannot listen" in fails("--port", "70000")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in fails("--port", str(taken.getsockname()[1]))

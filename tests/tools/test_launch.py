import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
from pathlib import Path
from unittest import mock

import psutil
import pytest

from mlx_hyds import cli
from mlx_hyds.cli import background
from mlx_hyds.errors import InputError
from mlx_hyds.tools import running_server
from mlx_hyds.tools.agents import AGENTS, agent_command
from mlx_hyds.tools.demo import SAMPLES
from mlx_hyds.tools.running_server import RunningServer, find_server
from tests.server.scripted import ScriptedEngine
from tests.server.serving import PATIENCE, serving

SAMPLE = SAMPLES / "deepseek_v4"
KEY = "a'$(key)"
SERVER = RunningServer(1234, "flash", 32_768, KEY)


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """Makes every agent a shell script, so that no real one can start."""
    (folder := tmp_path / "bin").mkdir()
    for program in ("env", "sh"):
        (folder / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)

    def install(script):
        for name in AGENTS:
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)

    return install


@pytest.fixture(scope="module")
def port():
    with serving(SAMPLE, "--api-key", KEY, engine=ScriptedEngine(SAMPLE, 80_000)) as served:
        yield served.server.listener.getsockname()[1]


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def launch(port, *words, agent="claude"):
    return cli.main(["launch", agent, "--port", str(port), *map(str, words)])


def test_claude_gets_no_credential_or_route_of_the_users(monkeypatch):
    theirs = "ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_AUTH_TOKEN"
    theirs += "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_BASE_URL"
    for name in (*theirs, "CLAUDE_CODE_USE_POWERSHELL_TOOL"):
        monkeypatch.setenv(name, "theirs")
    given = agent_command("claude", SERVER).environment()
    assert [name for name in given if given[name] == "theirs"] == [
        "CLAUDE_CODE_USE_POWERSHELL_TOOL"
    ]
    assert given["ANTHROPIC_BASE_URL"] == "http://127.0.0.1:1234"
    assert given["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] == "1"
    assert given["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "32768"
    assert given["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == "4096"


def test_codex_gets_a_provider_in_toml_and_its_key_in_a_variable():
    command = agent_command("codex", SERVER)
    config = tomllib.loads("\n".join(w.removeprefix("--config=") for w in command.words[1:]))
    provider = config["model_providers"][config["model_provider"]]
    assert provider["base_url"] == "http://127.0.0.1:1234/v1"
    assert command.environment()[provider["env_key"]] == KEY
    assert config["model_auto_compact_token_limit"] < config["model_context_window"] == 32_768


@pytest.mark.parametrize("theirs", ['{"agent": null}', '{"agent": {"build": "x"}}'])
def test_opencodes_agents_must_be_objects(monkeypatch, theirs):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", theirs)
    with pytest.raises(InputError, match="must be a JSON object"):
        agent_command("opencode", SERVER)


def test_opencode_keeps_the_users_permissions_and_has_no_other_provider(monkeypatch):
    theirs = {"permission": "ask", "agent": {"build": {"permission": "deny", "model": "cloud/x"}}}
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", json.dumps(theirs))
    config = json.loads(agent_command("opencode", SERVER).variables["OPENCODE_CONFIG_CONTENT"])
    assert config["permission"] == "ask"
    assert config["agent"]["build"] == {"permission": "deny", "model": "mlx_hyds/flash"}
    (provider,) = (config["provider"][name] for name in config["enabled_providers"])
    assert provider["models"]["flash"]["limit"] == {"context": 32_768, "output": 4096}


@pytest.mark.parametrize(("theirs", "given"), [("", "127.0.0.1"), ("a", "a,127.0.0.1"), ("*", "*")])
def test_no_proxy_gets_the_requests(monkeypatch, theirs, given):
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("no_proxy", theirs)
    environment = agent_command("codex", SERVER).environment()
    assert environment["NO_PROXY"] == environment["no_proxy"] == given


@pytest.mark.parametrize("agent", AGENTS)
def test_the_printed_command_is_the_one_that_is_run(agent, port, install, capfd, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "theirs")
    arguments = ["--", "--model", "a b", "--", "$HOME"]
    assert launch(port, "--api-key", KEY, "--print", *arguments, agent=agent) == 0
    printed = capfd.readouterr().out
    install('env; printf "%s\\n" "$@"; exit 7')
    assert launch(port, "--api-key", KEY, "--model", SAMPLE, *arguments, agent=agent) == 7
    ran = capfd.readouterr().out
    assert ran.splitlines()[-4:] == arguments[1:] and KEY in ran and "80000" in ran
    typed = subprocess.run(["sh", "-c", printed], capture_output=True, text=True).stdout
    differences = set(typed.splitlines()) ^ set(ran.splitlines())
    assert {line.partition("=")[0] for line in differences} <= {"_", "SHLVL", "LINES", "COLUMNS"}
    assert find_server(port, KEY)  # it was not ours to stop


@pytest.mark.parametrize(
    ("script", "status"),
    [("kill -INT $PPID; exit 3", 3), ("kill -TERM $PPID; exec /bin/sleep 60", 143)],
)
def test_ctrl_c_is_left_to_the_agent_and_a_kill_is_passed_on(port, install, script, status):
    install(f"/bin/sleep 0.2; {script}")
    assert launch(port, "--api-key", KEY) == status


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "has a key: give it with --api-key"),
        (["--api-key", "wrong"], "refuses this --api-key"),
        (["--api-key", "é"], "must be ASCII"),
        (["--api-key", KEY, "--model", "hy4"], "runs 'deepseek_v4', not 'hy4'"),
    ],
)
def test_a_server_that_is_not_the_one_asked_for_is_refused(port, install, capfd, words, message):
    install("exit 0")
    assert launch(port, *words) == 1 and message in capfd.readouterr().err


@pytest.mark.parametrize(
    "answer", [b"", b"SSH-2.0\r\n", b'HTTP/1.0 200 OK\r\n\r\n{"data": [{"id": "x"}]}', None]
)
def test_so_is_another_program_on_the_port(answer, install, capfd, monkeypatch):
    def respond():
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(answer)

    install("exit 0")
    monkeypatch.setattr(running_server, "ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if answer is not None:
            threading.Thread(target=respond, daemon=True).start()
        assert launch(listener.getsockname()[1], "--model", "flash") == 1
    assert "pick another --port" in capfd.readouterr().err


def test_nothing_is_loaded_without_an_agent_or_a_model_or_to_print(free_port, install, capfd):
    with mock.patch.object(background.PortLease, "start_server") as start:
        assert launch(free_port, "--model", "flash", "--print") == 0
        assert "ANTHROPIC_MODEL=flash" in capfd.readouterr().out
        assert launch(free_port, "--model", "flash") == 1
        assert "claude is not installed" in capfd.readouterr().err
        install("exit 0")
        assert launch(free_port) == 1
        assert "name a --model" in capfd.readouterr().err
    start.assert_not_called()


@pytest.mark.slow
def test_a_started_server_is_silent_and_lasts_as_long_as_any_launch(free_port, install, capfd):
    Path("mlx_hyds.py").write_text("raise SystemExit('a file of the project was run')")
    install("echo agent $CLAUDE_CODE_MAX_CONTEXT_TOKENS")
    # Another launch, as far as the lock goes. A process's own locks never exclude each other.
    lock = background._file_of(free_port, "lock")
    hold = f"from fcntl import *; lockf(f := open({str(lock)!r}, 'a+'), LOCK_SH); input('\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uISc", hold], **pipes) as other:
        other.stdout.readline()
        assert launch(free_port, "--model", SAMPLE) == 0
        output = capfd.readouterr()
        assert output.out == "agent 8192\n" and "Serving" not in output.err
        (server,) = (each for each in psutil.Process().children() if "serve" in each.cmdline())
        assert os.getsid(server.pid) != os.getsid(0) and find_server(free_port, None)
        other.kill()
    server.wait(PATIENCE)
    assert find_server(free_port, None) is None

"""`mlx_hyds launch`."""

import argparse
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from mlx_hyds.checkpoint.kept import NAME, name_of
from mlx_hyds.cli.background import leased
from mlx_hyds.cli.model import HELP, add_first_run_arguments
from mlx_hyds.errors import InputError
from mlx_hyds.models.budget import SHORT_CONTEXT
from mlx_hyds.paths import user_path
from mlx_hyds.server.access import Access
from mlx_hyds.tools.agents import AGENTS, Command, agent_command
from mlx_hyds.tools.first_run import prepare_model
from mlx_hyds.tools.kept_model import kept_models
from mlx_hyds.tools.running_server import RunningServer, find_server


def port(text: str) -> int:
    if not 0 < int(text) < 2**16:
        raise ValueError(text)
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    agents = parser.add_subparsers(required=True, dest="agent")
    for name in AGENTS:
        agent = agents.add_parser(name)
        agent.add_argument("--model", help=f"{HELP} (default: the server's, or the only one kept)")
        add_first_run_arguments(agent)
        agent.add_argument("--port", type=port, default=8080, help="default: 8080")
        agent.add_argument("--api-key", help="the server's key, if it has one")
        agent.add_argument(
            "--print", action="store_true", help="show the agent's command, and start nothing"
        )
        agent.add_argument("arguments", nargs="*", metavar="-- ARGUMENT", help="for the agent")


def run(args: argparse.Namespace) -> int:
    Access(api_key=args.api_key)  # refuses a key that no header can hold
    if args.print:
        print(_command(args, _running(args) or _assumed(args)))
        return 0
    if shutil.which(args.agent) is None:
        raise InputError(f"{args.agent} is not installed, or its folder is not in PATH")
    with leased(args.port) as lease:
        if (server := _running(args)) is None:
            model = args.model or _only_kept_model(args.port)
            prepare_model(model, prefer=args.prefer, yes=args.yes)  # its questions need a terminal
            server = lease.start_server(model, args.api_key)
        return _run_agent(_command(args, server))


def _running(args: argparse.Namespace) -> RunningServer | None:
    server = find_server(args.port, args.api_key)
    if server and args.model and _short_name(args.model) != name_of(Path(server.model)):
        raise InputError(
            f"the server on port {args.port} runs {server.model!r}, not {args.model!r}: "
            "leave out --model to use it, stop it, or pick another --port"
        )
    return server


def _short_name(model: str) -> str:
    """The same for a kept model's name, its folder and its hub id."""
    return name_of(user_path(model).absolute())


def _assumed(args: argparse.Namespace) -> RunningServer:
    print(
        f"No server is on port {args.port}, so this is for {SHORT_CONTEXT:,} tokens of context. "
        "Ask again once `mlx_hyds serve` is running, to use all that fits.",
        file=sys.stderr,
    )
    model = _short_name(args.model) if args.model else ""
    return RunningServer(args.port, model, SHORT_CONTEXT, args.api_key)


def _only_kept_model(port: int) -> str:
    names = [kept.name for kept in kept_models() if kept.ready]
    if len(names) != 1:
        choice = f"one of {', '.join(names)}" if names else "such as flash"
        raise InputError(f"no server is on port {port}: name a --model to start, {choice}")
    return names[0]


def _command(args: argparse.Namespace, server: RunningServer) -> Command:
    if not NAME.fullmatch(server.model):  # a folder's name may have signs that an agent interprets
        server = server._replace(model="local")
    command = agent_command(args.agent, server, args.arguments)
    if command.note:
        print(command.note, file=sys.stderr)
    return command


def _run_agent(command: Command) -> int:
    """Returns its exit status, as a shell would give it."""
    agent = subprocess.Popen(command.words, env=command.environment())
    # The terminal sends Ctrl-C and Ctrl-\ to the agent too, which decides what they mean.
    before = {n: signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGQUIT)}
    for number in (signal.SIGTERM, signal.SIGHUP):
        before[number] = signal.signal(number, lambda caught, _: agent.send_signal(caught))
    try:
        status = agent.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status

"""Starts real ranks on loopback. `mlx.launch` would do, but it exits with 0 when ranks fail."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


def start_ranks(count, arguments, scratch, environments=None):
    hosts = [[f"127.0.0.1:{port}"] for port in free_ports(count)]
    (scratch / "hosts.json").write_text(json.dumps(hosts))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    shared = os.environ | {"HOME": str(scratch)}
    if count > 1:  # a ring of one would wait for itself
        shared["MLX_HOSTFILE"] = str(scratch / "hosts.json")
    return [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=shared | {"MLX_RANK": str(rank)} | (environments[rank] if environments else {}),
            cwd=CHECKOUT,
            text=True,
            **pipes,
        )
        for rank in range(count)
    ]


def run_ranks(count, arguments, scratch, environments=None, typed=""):
    """Each rank's outcome. Rank 0 reads `typed`."""

    def finish(rank, process):
        try:
            out, errors = process.communicate("" if rank else typed, timeout=600)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.returncode, out, errors)

    with ThreadPoolExecutor(count) as threads:
        processes = start_ranks(count, arguments, scratch, environments)
        return list(threads.map(finish, range(count), processes))


def outputs(outcomes):
    assert not any(one.returncode for one in outcomes), "\n".join(one.stderr for one in outcomes)
    return [one.stdout for one in outcomes]

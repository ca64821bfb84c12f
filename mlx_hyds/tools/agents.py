"""What points each coding agent at a server, for one run and through none of its files."""

import json
import os
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mlx_hyds.errors import InputError
from mlx_hyds.tools.running_server import HOST, RunningServer

PROVIDER = "mlx_hyds"
# The agents ask for "high" unless told, which DeepSeek reads as an order to think at length.
EFFORT = "medium"
# Nothing is sent during a prefill, which takes an hour for a long prompt on a streamed model.
TIMEOUT_MS = 6 * 3600 * 1000


class Command(NamedTuple):
    words: list[str]
    variables: dict[str, str | None]  # None removes one
    note: str = ""  # for the user

    def environment(self) -> dict[str, str]:
        merged = {**os.environ, **self.variables}
        return {name: value for name, value in merged.items() if value is not None}

    def __str__(self) -> str:
        """As it would be typed in a shell."""
        removed = [f"-u {shlex.quote(n)}" for n, v in self.variables.items() if v is None]
        given = [f"{n}={shlex.quote(v)}" for n, v in self.variables.items() if v is not None]
        return " \\\n  ".join(["env", *removed, *given, shlex.join(self.words)])


def agent_command(agent: str, server: RunningServer, arguments: Sequence[str] = ()) -> Command:
    """The command that starts one of `AGENTS`, with the user's own `arguments`."""
    command = AGENTS[agent](server, arguments)
    # Each agent would otherwise hand even a request for this machine to the user's proxy.
    for name in ("NO_PROXY", "no_proxy"):
        hosts = os.environ.get(name) or os.environ.get(name.swapcase())
        command.variables[name] = hosts if hosts == "*" else ",".join(filter(None, [hosts, HOST]))
    return command


def _output_limit(server: RunningServer) -> int:
    """Agents keep this much of the context free, so a short one must get less than their usual."""
    return min(32_000, server.context // 8)


def _claude(server: RunningServer, arguments: Sequence[str]) -> Command:
    clouds = "BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "GATEWAY", "ANTHROPIC_"
    routes = ("ANTHROPIC_", "CLAUDE_CODE_OAUTH_", *(f"CLAUDE_CODE_USE_{each}" for each in clouds))
    variables: dict[str, str | None] = {n: None for n in sorted(os.environ) if n.startswith(routes)}
    variables |= {
        # Its settings files would otherwise overrule the address and the key.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": server.api_key or "none",
        "ANTHROPIC_MODEL": server.model,
        **{
            f"ANTHROPIC_DEFAULT_{size}_MODEL": server.model
            for size in ("FABLE", "OPUS", "SONNET", "HAIKU")
        },
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(_output_limit(server)),
        "API_TIMEOUT_MS": str(TIMEOUT_MS),
        "API_FORCE_IDLE_TIMEOUT": "0",
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(TIMEOUT_MS),
        "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS": str(TIMEOUT_MS),
        # It defers tools by default, but only for Anthropic's address.
        "ENABLE_TOOL_SEARCH": os.environ.get("ENABLE_TOOL_SEARCH", "true"),
    }
    # As a variable, the effort would also overrule /effort. The other option moves the project's
    # paths from the system text to the first message, so that projects share the cached tools.
    words = ["claude", "--effort", EFFORT, "--exclude-dynamic-system-prompt-sections", *arguments]
    note = (
        "Claude Code's auto mode is made for Anthropic's server. Here it has this model judge what "
        "is safe to run, which is slow, or refuses. Shift+Tab picks another mode."
    )
    return Command(words, variables, note)


def _codex(server: RunningServer, arguments: Sequence[str]) -> Command:
    provider = {
        "name": PROVIDER,
        "base_url": f"{server.url}/v1",
        "env_key": "LOCAL_SERVER_KEY",
        "stream_idle_timeout_ms": TIMEOUT_MS,
    }
    settings = {
        "model": server.model,
        "model_provider": PROVIDER,
        "model_context_window": server.context,
        "model_auto_compact_token_limit": server.context - _output_limit(server),
        "model_reasoning_effort": EFFORT,
        **{f"model_providers.{PROVIDER}.{key}": value for key, value in provider.items()},
    }
    options = [f"--config={key}={json.dumps(value)}" for key, value in settings.items()]
    return Command(["codex", *options, *arguments], {"LOCAL_SERVER_KEY": server.api_key or "none"})


def _opencode(server: RunningServer, arguments: Sequence[str]) -> Command:
    model = f"{PROVIDER}/{server.model}"
    limit = {"context": server.context, "output": _output_limit(server)}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": f"{server.url}/v1",
            "apiKey": server.api_key or "none",
            "headerTimeout": TIMEOUT_MS,
            "chunkTimeout": TIMEOUT_MS,
        },
        "models": {server.model: {"limit": limit}},
    }
    config = _inline_opencode_config()
    agents = config["agent"]
    for name in ("build", "plan", "general", "explore", "compaction", "summary", "title"):
        agents[name] = agents.get(name, {}) | {"model": model}
    config |= {
        "agent": agents,
        "model": model,
        "small_model": model,
        "enabled_providers": [PROVIDER],  # the user's own agents may name a cloud's model
        "provider": {PROVIDER: provider},
    }
    return Command(["opencode", *arguments], {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def _inline_opencode_config() -> dict[str, Any]:
    """The user's own, which may hold permissions."""
    try:
        config = {**json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}")}
        agents = {**config.get("agent", {})}
        return config | {"agent": {name: {**agent} for name, agent in agents.items()}}
    except (ValueError, TypeError):
        raise InputError(
            "OPENCODE_CONFIG_CONTENT must be a JSON object without comments, and so must its agents"
        ) from None


AGENTS: dict[str, Callable[[RunningServer, Sequence[str]], Command]] = {
    "claude": _claude,
    "codex": _codex,
    "opencode": _opencode,
}

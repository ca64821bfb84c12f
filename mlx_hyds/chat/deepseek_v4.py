"""DeepSeek-V4's prompt format. The releases describe it in Python, not in a Jinja template."""

import contextlib
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from mlx_hyds.chat import dsml
from mlx_hyds.chat.formats import ChatFiles, ChatFormat, Family, Jinja, left_out
from mlx_hyds.chat.markup import Tools
from mlx_hyds.chat.messages import (
    Message,
    as_turns,
    function_of,
    in_call_order,
    normalized,
    to_json,
    with_system,
)
from mlx_hyds.chat.sentences import CONFIG_KEY, ENCODER_FILE, PromptStrings, as_config
from mlx_hyds.errors import InputError

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT, REMINDER = "<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>"
THINK, THINK_END = dsml.MARKUP.think_start, dsml.MARKUP.think_end
TASKS = ("action", "query", "authority", "domain", "title", "read_url")
ASKING_ROLES = ("user", "developer")


@dataclass(frozen=True)
class Template:
    """Our `ChatFormat.template`. Tools, formats and the higher efforts need the `sentences`."""

    sentences: PromptStrings | None

    def __call__(
        self,
        messages: list[Message],
        *,
        tools: Tools = None,
        response_format: Any = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        drop_thinking: bool = True,  # the release's own name
        **_meant_for_other_templates: Any,
    ) -> str:
        thinking = reasoning_effort != "none"
        turns = _merge_into_user_turns(as_turns(messages))
        for key, value in (("tools", tools), ("response_format", response_format)):
            if value:
                turns = with_system(turns)
                turns[0] = turns[0] | {key: value}

        # Replies before this turn lose their reasoning, unless there are tools.
        reasons_from = 0
        if thinking and drop_thinking and not any(turn.get("tools") for turn in turns):
            turns, reasons_from = _forget_before_last_question(turns)

        text = [BOS, self._effort(reasoning_effort)]
        asked = False  # whether a question has come that the assistant's next turn answers
        for i, turn in enumerate(turns):
            reasons = thinking and i >= reasons_from
            if turn["role"] == "assistant" and not asked:
                text.append(_opener(reasons))
            if turn["role"] != "latest_reminder":
                asked = turn["role"] in ASKING_ROLES or "task" in turn
            text.append(self._turn(turn, reasons and not (i and "task" in turns[i - 1])))
            following = turns[i + 1]["role"] if i + 1 < len(turns) else None
            if following is None and continue_final_message:
                break
            if turn["role"] == "assistant":
                text.append(EOS)
            if "task" in turn and following in (None, "assistant", "latest_reminder"):
                text.append(_task(turn["task"], thinking))
            elif following is None and add_generation_prompt:
                text.append(_opener(thinking))
            elif following is None and turn["role"] in ASKING_ROLES:
                # mlx-lm's server finds the end of the system text where this differs from a prompt.
                text.append(ASSISTANT)
            elif following in ("assistant", "latest_reminder") and turn["role"] in ASKING_ROLES:
                text.append(_opener(reasons))
        return "".join(text)

    def _turn(self, turn: Message, reasons: bool) -> str:
        match turn["role"]:
            case "system":
                return turn["content"] + self._declarations(turn)
            case "user":
                return USER + turn["content"]
            case "developer":
                return USER + turn["content"] + self._declarations(turn)
            case "latest_reminder":
                return REMINDER + turn["content"]
        reasoning = turn["reasoning_content"] + THINK_END if reasons else ""
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        return reasoning + turn["content"] + (dsml.write_calls(calls) if calls else "")

    def _declarations(self, turn: Message) -> str:
        text = ""
        if tools := turn.get("tools"):
            text += "\n\n" + self._sentences_for("tools").about_tools(
                "\n".join(to_json(function_of(tool)) for tool in tools)
            )
        if schema := turn.get("response_format"):
            text += "\n\n" + self._sentences_for("a response format").about_format(to_json(schema))
        return text

    def _effort(self, effort: str | None) -> str:
        if effort == "none" or (self.sentences is None and effort in (None, "low")):
            return ""
        sentences = self._sentences_for(f"the effort {effort}")
        return sentences.efforts[effort or sentences.default_effort]

    def _sentences_for(self, purpose: str) -> PromptStrings:
        if self.sentences is None:
            raise InputError(f"for {purpose}, copy the release's {ENCODER_FILE} into this model")
        return self.sentences


@dataclass(frozen=True)
class AddedTemplate:
    """A Jinja template that someone added, for the requests of which it leaves nothing out."""

    jinja: Jinja
    ours: Template

    def __call__(self, messages: list[Message], **options: Any) -> str:
        turns, effort = as_turns(messages), options.get("reasoning_effort")
        with contextlib.suppress(InputError):  # the template refuses the request
            if self._follows(effort) and not left_out(self.jinja, turns, _asking(effort, options)):
                text = self.jinja(turns, **_asking(effort, options))
                if all(part in text for part in _particulars(turns, options)):
                    return text
        return self.ours(messages, **options)

    def _follows(self, effort: str | None) -> bool:
        """Whether asking for this effort changes the prompt, where it does in our format."""
        if effort in (None, "low"):
            return True
        question = [{"role": "user", "content": "?"}]
        asked, usual = (_asking(each, {"add_generation_prompt": True}) for each in (effort, None))
        return self.jinja(question, **asked) != self.jinja(question, **usual)


def _asking(effort: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """The options for an added template, which may switch thinking by either name."""
    thinking = effort != "none"
    options = {key: value for key, value in options.items() if key != "reasoning_effort"}
    options |= {"enable_thinking": thinking, "thinking_mode": "thinking" if thinking else "chat"}
    return options | ({"reasoning_effort": effort} if thinking and effort else {})


def _particulars(turns: list[Message], options: dict[str, Any]) -> list[str]:
    """What `left_out` does not look for: tasks, and the reasoning that the caller asks to keep."""
    kept = turns[-1:] if options.get("continue_final_message") else []
    kept = kept if options.get("drop_thinking", True) else turns
    tasks = [f"<｜{turn['task']}｜>" for turn in turns if "task" in turn]
    return tasks + [turn.get("reasoning_content", "").strip() for turn in kept]


def _opener(reasons: bool) -> str:
    return ASSISTANT + (THINK if reasons else THINK_END)


def _task(name: str, thinking: bool) -> str:
    """The token that asks for a short classification in place of a reply."""
    if name not in TASKS:
        raise InputError(f"the task must be one of {', '.join(TASKS)}, not {name!r}")
    return (_opener(thinking) if name == "action" else "") + f"<｜{name}｜>"


def _merge_into_user_turns(messages: list[Message]) -> list[Message]:
    """There is no tool role: adjacent results and user messages make one user turn."""
    turns: list[Message] = []
    calls: list[Message] = []
    for from_user, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if from_user:
            turns.append(_user_turn(run, calls))
        else:
            turns += run
            calls = run[-1].get("tool_calls") or calls
    return turns


def _user_turn(run: list[Message], calls: list[Message]) -> Message:
    if len(run) == 1 and run[0]["role"] == "user":
        return run[0]
    results = in_call_order((message for message in run if message["role"] == "tool"), calls)
    blocks = (f"<tool_result>{result['content']}</tool_result>" for result in results)
    parts = [next(blocks) if message["role"] == "tool" else message["content"] for message in run]
    task = {"task": run[-1]["task"]} if "task" in run[-1] else {}
    return {"role": "user", "content": "\n\n".join(parts), **task}


def _forget_before_last_question(turns: list[Message]) -> tuple[list[Message], int]:
    """Drops earlier developer turns, and returns the place of the last question."""
    last = next((i for i in reversed(range(len(turns))) if turns[i]["role"] in ASKING_ROLES), 0)
    earlier = [turn for turn in turns[:last] if turn["role"] != "developer"]
    return earlier + turns[last:], len(earlier)


def _chat_format(files: ChatFiles) -> ChatFormat | None:
    stored = files.tokenizer_config.get(CONFIG_KEY)
    ours = Template(PromptStrings.from_config(stored) if stored else None)
    if files.jinja:
        return ChatFormat(AddedTemplate(files.jinja, ours), dsml.MARKUP, USER)
    is_base_model = not stored and files.config.get("expert_dtype") == "fp8"
    return None if is_base_model else ChatFormat(ours, dsml.MARKUP, USER)


def _transcript(messages: list[Message], added_tokens: list[str]) -> str:
    """It leaves out the opening token, which every calibration passage is given."""
    return Template(None)(normalized(messages), drop_thinking=False).removeprefix(BOS)


FAMILY = Family(_chat_format, _transcript, as_config)

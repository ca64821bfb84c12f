import io
import json
import os
import re
import sys

import pexpect
import pytest

from devtools.faults import spoil_logits
from devtools.stand_ins import write_babbler
from mlx_hyds import cli
from mlx_hyds.draft.lookup import History, Match
from mlx_hyds.engine.events import Done, Statistics, Token
from mlx_hyds.tools.conversation import Conversation, Engine
from mlx_hyds.tools.demo import SAMPLES
from mlx_hyds.tools.repl import autosave
from mlx_hyds.tools.repl.autosave import Autosave, ChatKind, last_chat


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_babbler(tmp_path_factory.mktemp("model"), "hy_v4", max_position_embeddings=8192)


@pytest.fixture
def piped(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(lines, *options):
        data = lines.encode(errors="surrogateescape")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        quick = ["--max-tokens=2", "--effort=none", "--temp=0"]
        status = cli.main(["chat", "--model", str(folder), *quick, *options])
        return status, *capsys.readouterr()

    return run


def test_statistics_show_the_drafts(piped, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "1")
    monkeypatch.setattr(History, "match", lambda *_: Match(4, [1]))  # a babbler never says 1
    _, _, notes = piped("Hi\n", "--max-tokens=4")
    assert "0% of drafts accepted, 1.00 tokens a pass" in notes


def saved(path):
    return json.loads(path.read_text())


def asked(path):
    return [message["content"] for message in saved(path)["messages"] if message["role"] == "user"]


@pytest.mark.slow
def test_in_a_terminal(folder, tmp_path):
    environment = os.environ | {
        "HOME": str(tmp_path),
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
    }
    words = ["-m", "mlx_hyds", "chat", "--model", str(folder), "--temp=0"]
    repl = pexpect.spawn(sys.executable, words, env=environment, cwd=tmp_path, timeout=300)

    def type_(keys, *expected):
        repl.expect_exact("\x1b[?2004h")  # the prompt turns bracketed paste on
        repl.send(keys)
        for text in expected:
            repl.expect_exact(text)

    try:
        type_("One\r", "Reading", "Thinking")
        repl.sendintr()
        repl.expect_exact("stopped")
        (history := tmp_path / ".cache/mlx_hyds/chat_history").unlink()
        type_("/set max_tokens 2\r", "max_tokens 2")
        type_("abandoned\x03")
        type_("\x1b[200~Two\rlines\x1b[201~\x1b\rand\\\rmore\r", "2 tokens at", "context", "GiB")
        type_("\x1b[A again\r", "2 tokens at")
        type_("/undo\r", "undone")
        type_("!\r", "2 tokens at")
        type_("/save chat.json\r", "saved 6 messages")
        type_("/resume chat.json\r", "> One", "and", "resumed 6 messages")
        type_("\x04")
        repl.expect(pexpect.EOF)
    finally:
        repl.close()
    assert repl.exitstatus == 0
    lines = "Two\nlines\nand\nmore"
    assert asked(tmp_path / "chat.json") == ["One", lines, f"{lines} again!"]
    assert "+Two" in history.read_text() and history.stat().st_mode & 0o077 == 0


def test_commands_on_a_pipe(piped, tmp_path):
    (tmp_path / "my notes.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    script = [
        *("\ufeff/system Be brief", "/effort xhigh", "/think off", "/think on", "/set top-p 0.5"),
        *(
            "/budget off",
            "/budget 0",
            "gone",
            "/clear",
            "/file my\\ notes.txt",
            "Sum up",
            "",
            "/usr/bin is?",
            "/retry",
        ),
        *("/save chat.json", "/quit", "never sent"),
    ]
    status, _, notes = piped("\r\n".join(script))
    assert status == 0
    stored = saved(tmp_path / "chat.json")
    assert (stored["system"], stored["effort"], stored["sampling"]["top_p"]) == (
        "Be brief",
        "max",
        0.5,
    )
    assert stored["thinking_budget"] == 0
    file = '<file name="my notes.txt">\na\nb\n</file>\n\n'
    assert asked(tmp_path / "chat.json") == [file + "Sum up", "/usr/bin is?"]
    assert (len(stored["messages"]), notes.count("read 1 at")) == (4, 1)

    _, _, notes = piped("/system\n/set\n", "--resume", "chat.json", "--top-k", "3")
    assert "4 messages with their cache" in notes and "Be brief" in notes
    assert "top_p 0.5 · top_k 3" in notes


def test_one_prompt_takes_standard_input_and_can_be_continued(piped, tmp_path):
    last = tmp_path / ".cache/mlx_hyds/last_chat.json"
    assert piped("", "--continue")[::2] == (
        1,
        "mlx_hyds: there is no earlier conversation to continue\n",
    )
    status, answer, _ = piped("\ufeffa\nb\n", "-p", "/sum up")
    assert (status, asked(last)) == (0, ["/sum up\n\na\nb"]) and answer.strip()
    piped("/help\n/exit\nnever sent\n")
    piped("secret\n", "--continue", "--no-history")
    piped("more\n", "--continue")
    assert asked(last) == ["/sum up\n\na\nb", "more"] and last.stat().st_mode & 0o077 == 0
    piped("/clear\n", "--continue")
    assert asked(last) == []


def test_one_prompt_needs_no_standard_input_and_fails_without_an_answer(piped, monkeypatch):
    main = cli.main
    monkeypatch.setattr(cli, "main", lambda args: setattr(sys, "stdin", None) or main(args))
    status, answer, notes = piped("", "-p", "Hi", "--effort=high")
    assert (status, answer) == (1, "") and "limit came before the answer" in notes


def test_a_glob_sends_all_its_files_or_none(piped, tmp_path):
    (tmp_path / "src/deep").mkdir(parents=True)
    for name, data in {"b.py": b"2", "deep/a.py": b"1", "c.bin": b"\xff", "[x].txt": b"3"}.items():
        (tmp_path / "src" / name).write_bytes(data)
    lines = ["/file src/*", "/file src/*.c", "/file src/**/*.py", "/file src/[x].txt", "Go"]
    _, _, notes = piped("\n".join([*lines, "/save chat"]))
    assert "c.bin is not UTF-8" in notes and "no file matches src/*.c" in notes
    names = re.findall('name="(.*)"', asked(tmp_path / "chat")[0])
    assert names == ["src/b.py", "src/deep/a.py", "[x].txt"]


def test_a_glob_may_start_in_a_folder_with_brackets(piped, tmp_path):
    (tmp_path / "app/[id]").mkdir(parents=True)
    (tmp_path / "app/[id]/page.tsx").write_text("1")
    assert "app/[id]/page.tsx (" in piped("/file app/[id]/*.tsx")[2]


def test_each_slip_gets_one_line_and_the_chat_goes_on(piped, tmp_path):
    (tmp_path / "binary").write_bytes(b"\xff\x00")
    (tmp_path / "long").write_text("x" * 70_000)
    slips = {
        "/nope": "no /nope",
        "/retry": "nothing to reply to",
        "/undo": "nothing to undo",
        "/undo 2": "usage",
        "/think maybe": "usage",
        "/budget -1": "usage",
        "/effort huge": "must be one of",
        "/set temp nan": "temp must be",
        "/set colour 1": "cannot set",
        "/set temp": "usage",
        "/file": "usage",
        "/file .": "is a folder",
        "/file ~nobody-at-all/notes": "no file",
        "/file binary": "not UTF-8",
        "/file long": "more than the context",
        "/save no/such": "no folder",
        "/resume long": "not valid JSON",
        "/resume missing": "No such file",
        "x" * 9000: "the context holds",
    }
    status, answers, notes = piped("\n".join([*slips, "Hi"]))
    *errors, statistics = notes.splitlines()
    assert all(cause in line for cause, line in zip(slips.values(), errors, strict=True))
    assert status == 1 and answers.strip() and "2 tokens at" in statistics


@pytest.mark.parametrize("options", [(), ("-p", "Hi")])
def test_input_in_another_encoding_is_refused(piped, options):
    assert piped("Zo\udceb", *options) == (1, "", "mlx_hyds: standard input is not UTF-8 text\n")


def test_a_pipe_gets_the_model_s_text_exactly(piped, monkeypatch):
    pieces = ["**a**\x1b", "[2J\x07\r\n\tb\u202e é "]

    def submit(engine, request, listener):
        for event in [*(Token(5, piece) for piece in pieces), Done(Statistics())]:
            listener(event)

    monkeypatch.setattr(Engine, "submit", submit)
    assert piped("", "-p", "Hi")[2].startswith("\nstopped")  # on a line of its own, under 2>&1
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert piped("", "-p", "Hi")[1] == "".join(pieces)
    assert piped("Hi\nHo")[1] == 2 * ("".join(pieces) + "\n")


def test_garbage_is_one_line_and_costs_no_earlier_reply(piped, tmp_path, monkeypatch):
    piped("Hi\n")
    before = saved(last := tmp_path / ".cache/mlx_hyds/last_chat.json")
    spoil_logits(monkeypatch, 0)
    for lines, *options in [("/retry\n", "--continue"), ("", "-p", "Ho")]:
        status, answer, notes = piped(lines, *options)
        assert (status, answer) == (1, "") and "computed garbage" in notes.splitlines()[-1]
    assert saved(last) == before


def test_no_chat_replaces_another(piped, tmp_path):
    home = tmp_path / ".cache/mlx_hyds"
    piped("first\n/save a.json\n")
    piped("second\n/resume a.json\nthird\n")
    piped("/help\n/system\n", "--resume", "a.json")
    piped("", "-p", "question")
    piped("", "--continue", "-p", "follow-up")
    piped("fourth\n", "--continue")
    assert asked(home / "last_chat.json") == ["first", "third", "fourth"]
    assert sorted(map(asked, (home / "chats").iterdir())) == [
        ["first"],
        ["first", "third", "fourth"],
        ["question", "follow-up"],
        ["second"],
    ]


def test_two_chats_may_continue_the_file_of_0_2_0_and_scripts_push_out_neither(
    folder, tmp_path, monkeypatch
):
    def say(saver, *texts):
        chat.messages = [{"role": "user", "content": text} for text in texts]
        saver.save(chat)

    chat = Conversation(folder)
    chat.save(tmp_path / "last_chat.json")
    savers = [Autosave(tmp_path, ChatKind.TYPED) for _ in range(2)]
    for saver in savers:
        saver.take_over(last_chat(tmp_path, ChatKind.TYPED))
    monkeypatch.setattr(autosave, "MAX_KEPT", 2)
    for turns in (1, 2):
        for saver, text in zip(savers, "ab", strict=True):
            say(saver, *text * turns)
    for _ in range(3):
        say(Autosave(tmp_path, ChatKind.PIPED), "script")
    kept = sorted(map(asked, (tmp_path / "chats").iterdir()))
    assert kept == [["a", "a"], ["b", "b"], ["script"], ["script"]]
    assert asked(last_chat(tmp_path, ChatKind.TYPED)) in kept[:2]


def test_a_seed_repeats_the_replies(piped):
    first, second, other = (piped("Hi", "--temp=1", f"--seed={seed}")[1] for seed in (1, 1, 2))
    assert first == second != other


@pytest.mark.parametrize("model_type", ["deepseek_v4", "hy_v4"])
def test_a_pipe_gets_only_a_samples_answers(piped, model_type):
    options = ["--model", str(SAMPLES / model_type), "--max-tokens=100", "--effort=low"]
    status, answers, notes = piped("My name is Eva.\nWhat is my name?\n", *options)
    assert (status, answers) == (0, "Welcome, Eva!\nYour name is Eva.\n")
    assert "I look back and find Eva." in notes

"""The texts that are scored. None was written for this project, and no constant was chosen on them.

They are read from Debian's packages, and from the source archive of claude-code-log 1.7.0 (Daniel
Demmel, MIT), which holds recorded calls of a coding agent. docs/quality.md says how to unpack them.
"""

import gzip
import json
import re
from pathlib import Path

ABSENT = ("Polish", "Greek", "Perl")  # from the calibration text
CODE_AND_AGENT = ("Python", "C++", "JavaScript", "Perl", "agent")
MESSAGE_CHARACTERS = 400  # so that a passage holds both calls and results


def scored_texts(root: Path) -> dict[str, str]:
    """Each kind's text, from packages that were unpacked in `root`."""
    share = root / "usr/share"

    def read(path):
        return path.read_text(encoding="utf-8")

    def sayings(name):
        return read(share / "games/fortunes" / name).replace("\n%\n", "\n\n")

    def manual(language):
        path = share / f"debian-reference/debian-reference.{language}.txt.gz"
        return _mostly("[ぁ-ヿ一-鿿]", gzip.decompress(path.read_bytes()).decode())

    return {
        "English": sayings("literature"),
        "German": sayings("de/anekdoten"),
        "Polish": sayings("pl/sapkowski"),
        "Russian": sayings("ru/book"),
        "Greek": _mostly("[ά-ώ]", read(share / "vim/vim90/tutor/tutor.el.utf-8")),
        "Chinese": manual("zh-cn"),
        "Japanese": manual("ja"),
        "mathematics": read(share / "pari/doc/tutorial-mf.tex"),
        "Python": read(root / "usr/lib/python3/dist-packages/bottle.py"),
        "C++": read(root / "usr/include/c++/12/bits/stl_tree.h"),
        "JavaScript": read(share / "nodejs/express/lib/response.js"),
        "Perl": read(share / "perl/5.36.0/File/Find.pm").partition("__END__")[0],
        "agent": _agent(root / "claude_code_log-1.7.0/dev-docs/messages/claude-code/tools"),
    }


def excerpts(ids: list[int], count: int, length: int) -> list[list[int]]:
    """Runs of `length` tokens, from the middles of `count` equal parts of `ids`."""
    part = len(ids) // count
    assert part >= length
    return [ids[n * part + (part - length) // 2 :][:length] for n in range(count)]


def _mostly(letters, text):
    """The lines of a translation that are more than half `letters`."""
    lines = map(str.strip, text.splitlines())
    return "\n".join(line for line in lines if len(re.findall(letters, line)) > len(line) / 2)


def _agent(folder):
    """Each tool's call and result, in Granite's markup."""

    def content(path):
        return json.loads(path.read_text(encoding="utf-8"))["message"]["content"][0]

    def turn(role, text):
        return f"<|start_of_role|>{role}<|end_of_role|>{text[:MESSAGE_CHARACTERS]}<|end_of_text|>\n"

    turns = []
    for path in sorted(folder.glob("*-tool_use.jsonl")):
        call, result = content(path), content(Path(str(path).replace("_use.", "_result.")))
        calls = json.dumps([{"name": call["name"], "arguments": call["input"]}])
        turns += turn("assistant", f"<|tool_call|>{calls}"), turn("tool", str(result["content"]))
    return "".join(turns)

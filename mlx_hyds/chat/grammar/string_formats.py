"""The patterns of the formats that are enforced. Any other is an annotation, as in JSON Schema."""

_HEX = "[0-9A-Fa-f]"

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = (
    r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])"  # of every month
    "|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
)
_DATE = rf"((?!0000)\d{{4}}-({_DAY})|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?([Zz]|[+-]{_CLOCK})"
# ISO 8601's, as zod and pydantic read it. RFC 3339 skips no unit, which turns PT1H5S into PT1H5M.
_HOURS = r"T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?"
_DURATION = rf"P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?({_HOURS})?)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _ipv6() -> str:
    """Eight groups, or up to seven around `::`. An IPv4 address may stand for the last two."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"({group}:){{6}}({group}:{group}|{_IPV4})"]
    for before in range(8):
        room = 7 - before
        tails = [f"({group}:){{0,{room - 1}}}{group}"] if room > 0 else []
        tails += [f"({group}:){{0,{room - 2}}}{_IPV4}"] if room > 1 else []
        head = f"({group}:){{{before}}}" if before else ":"
        forms.append(f"{head}:({'|'.join(tails)})?")
    return f"({'|'.join(forms)})"


def _uri(letters: str = "", *, relative: bool = False) -> str:
    """RFC 3986's URI or reference. An IRI has further `letters`."""

    def text(marks: str) -> str:
        return rf"([\w{letters}.~!$&'()*+,;={marks}-]|%{_HEX}{{2}})*"

    authority = rf"//({text(':')}@)?(\[{_ipv6()}\]|{text('')})(:\d*)?(/{text(':@/')})?"
    start = f"[A-Za-z][A-Za-z0-9+.-]*:({authority}|(?!//){text(':@/')})"
    if relative:
        start += f"|{authority}|(?!//){text('@')}(/{text(':@/')})?"
    return rf"({start})(\?{text(':@/?')})?(#{text(':@/?')})?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_BEYOND_ASCII = "\xa0-\ud7ff\uf900-\ufdcf\U00010000-\U000efffd"
_WHOLE = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": rf"{_WORD}(\.{_WORD})*@({_HOST}|\[{_IPV4}\])",
    "hostname": rf"{_HOST}\.?",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri(),
    "uri-reference": _uri(relative=True),
    "iri": _uri(_BEYOND_ASCII),
    "iri-reference": _uri(_BEYOND_ASCII, relative=True),
    "json-pointer": "(/([^~]|~[01])*)?",
    "uuid": _uuid(),
    # pydantic's own
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    **{f"uuid{version}": _uuid(version, "[89ABab]") for version in "1345678"},
}
FORMATS = {name: f"^({pattern})$" for name, pattern in _WHOLE.items()}

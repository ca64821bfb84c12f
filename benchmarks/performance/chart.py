"""A bar chart as SVG. It has its own background, so it reads on light and dark pages alike."""

from html import escape

WIDTH, LABELS, BARS, ROW, GAP = 720, 190, 460, 24, 14
OUR_COLOUR, PEER_COLOUR = "#1a6fd4", "#a7adb5"

Bar = tuple[str, float, bool]  # label, value, and whether it is ours


def bar_chart(title: str, groups: dict[str, list[Bar]]) -> str:
    largest = max(value for bars in groups.values() for _, value, _ in bars)
    parts, y = [_text(16, 28, title, 'font-size="15" font-weight="600"')], 48
    for name, bars in groups.items():
        parts.append(_text(16, y + 14, name, 'font-weight="600"'))
        for label, value, ours in bars:
            width, colour = BARS * value / largest, OUR_COLOUR if ours else PEER_COLOUR
            parts += [
                _text(LABELS - 8, y + 14, label, 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{y}" width="{width:.0f}" height="18" fill="{colour}"/>',
                _text(LABELS + width + 6, y + 14, f"{value:,.0f}"),
            ]
            y += ROW
        y += GAP
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" width="{WIDTH}" '
        f'font-family="sans-serif" font-size="13" role="img"><title>{escape(title)}</title>'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" fill="#1f2328" {attributes}>{escape(words)}</text>'

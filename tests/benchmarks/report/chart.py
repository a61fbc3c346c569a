"""Bar charts as one SVG. It has no background, and its colours are mid-tones that show on white and on black."""

from html import escape

from .markdown import number

WIDTH, LABELS, BARS, ROW = 780, 300, 400, 26
_TEXT, _OURS, _PEER = "#78808a", "#2f81f7", "#8c959f"


def chart(tables, *, ours, floor):
    """A panel for each table, best first. Labels that start with `ours` are coloured, and `floor` is hollow."""
    shapes, top = [], 0
    for table in tables:
        is_rate = table.unit.endswith("/s")
        heading = f"{table.title}, {table.unit} ({'more' if is_rate else 'less'} is better)"
        shapes.append(f'<text x="0" y="{top + 20}" font-size="15" font-weight="600">{escape(heading)}</text>')
        top += 34
        scale = BARS / max(map(max, table.samples.values()))
        for label in sorted(table.samples, key=table.median, reverse=is_rate):
            shapes.append(_bar(table, label, top, scale, label.startswith(ours), label == floor))
            top += ROW
        top += 16
    shapes.append(f'<text x="0" y="{top + 8}" font-size="12">Bars are medians. Lines span all rounds.</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top + 16}" viewBox="0 0 {WIDTH} {top + 16}"'
        f' role="img" font-family="system-ui, sans-serif" font-size="14" fill="{_TEXT}">\n'
        f"<title>{escape('; '.join(table.title for table in tables))}</title>\n" + "\n".join(shapes) + "\n</svg>\n"
    )


def _bar(table, label, top, scale, is_ours, is_floor):
    value, values = table.median(label), table.samples[label]
    low, high = LABELS + min(values) * scale, LABELS + max(values) * scale
    paint = f'fill="none" stroke="{_PEER}"' if is_floor else f'fill="{_OURS if is_ours else _PEER}"'
    emphasis = f' fill="{_OURS}" font-weight="600"' if is_ours else ""
    return (
        f'<g{emphasis}><text x="{LABELS - 10}" y="{top + 14}" text-anchor="end">{escape(label)}</text>'
        f'<rect x="{LABELS}" y="{top}" width="{max(1, value * scale):.1f}" height="18" rx="2" {paint}/>'
        f'<path d="M{low:.1f} {top + 9}H{high:.1f}" stroke="#d47616" stroke-width="2"/>'
        f'<text x="{high + 7:.1f}" y="{top + 14}">{number(value)}</text></g>'
    )

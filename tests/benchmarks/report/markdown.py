"""The report as Markdown, padded so that it reads as well in a terminal as in the docs."""


def number(value):
    """Three significant digits, and never an exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:.6f}".rstrip("0").rstrip(".")


def grid(head, rows):
    """The first column is text, and the others are aligned to the right."""
    first, *others = (max(4, *map(len, column)) for column in zip(head, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in others)]
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], others)] for row in [head, rule, *rows]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _table(table):
    head = [table.title, table.unit, "range", "spread", "rounds"]
    rows = []
    for label, values in table.samples.items():
        several = len(values) > 1
        extent = f"{number(min(values))} to {number(max(values))}" if several else ""
        spread = f"{table.spread(label):.0%}" if several else ""
        rows.append([label, number(table.median(label)), extent, spread, str(len(values))])
        if table.baseline:
            rows[-1].append(f"{number(table.ratio(label, table.baseline))}x")
    return f"{grid([*head, 'ratio'] if table.baseline else head, rows)}\n\n{table.note}".strip()


def _targets(targets):
    rows = [
        [
            each.text,
            f"{number(each.value)}{each.unit}",
            f"{each.rule} {number(each.bound)}{each.unit}",
            "met" if each.is_met else "MISSED",
        ]
        for each in targets
    ]
    return grid(["Target", "measured", "wanted", "result"], rows)


def section_text(name, section):
    parts = [f"## {name} ({section.seconds:.0f} s)", *map(_table, section.tables)]
    if section.targets:
        parts.append(_targets(section.targets))
    if section.error:
        parts.append(f"FAILED:\n\n```\n{section.error.strip()}\n```")
    return "\n\n".join(parts) + "\n"


def summary_text(report):
    sections = report.sections.values()
    parts = ["## Summary"]
    if targets := [target for section in sections for target in section.targets]:
        parts += [_targets(targets), f"{sum(each.is_met for each in targets)} of {len(targets)} targets met."]
    if distances := [pair for section in sections for pair in section.distances.items()]:
        rows = [[path, f"{number(times)}x"] for path, times in sorted(distances, key=lambda pair: -pair[1])]
        parts.append(grid(["Furthest from its floor first", "time against the floor"], rows))
    if failed := [name for name, section in report.sections.items() if section.error]:
        parts.append(f"FAILED: {', '.join(failed)}.")
    parts.append("Figures are medians, and ratios are of medians. The spread is the range as a share of the median.")
    parts.append("\n".join(f"- {name}: {value}" for name, value in report.environment.items()))
    return "\n\n".join(parts) + "\n"


def report_text(report):
    return "\n".join([*(section_text(*each) for each in report.sections.items()), summary_text(report)])

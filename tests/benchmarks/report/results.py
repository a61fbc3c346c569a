"""What a run measured, and the arithmetic on it."""

from dataclasses import asdict, dataclass, field
from math import ceil
from statistics import median


def percentile(values, percent):
    """By nearest rank, so it is always a value that was measured."""
    return sorted(values)[max(0, ceil(len(values) * percent / 100) - 1)]


@dataclass
class Table:
    """One measure, with each label's value in each round."""

    title: str
    unit: str
    samples: dict[str, list[float]]
    # The label that the others are shown as a multiple of.
    baseline: str | None = None
    note: str = ""

    def median(self, label):
        return median(self.samples[label])

    def spread(self, label):
        """The whole range of the rounds, as a share of their median."""
        values = self.samples[label]
        return (max(values) - min(values)) / self.median(label) if self.median(label) else 0

    def ratio(self, label, other):
        return self.median(label) / self.median(other)


@dataclass
class Target:
    text: str
    value: float
    # "at least", "at most" or "under".
    rule: str
    bound: float
    unit: str = "x"

    @property
    def is_met(self):
        rules = {
            "at least": self.value >= self.bound,
            "at most": self.value <= self.bound,
            "under": self.value < self.bound,
        }
        return rules[self.rule]


@dataclass
class Section:
    """One scenario's results. `distances` are how many times as long as its floor each path takes."""

    tables: list[Table] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    distances: dict[str, float] = field(default_factory=dict)
    seconds: float = 0
    error: str = ""

    def table(self, title, unit, samples, *, scale=1, baseline=None, note=""):
        scaled = {label: [value * scale for value in values] for label, values in samples.items()}
        self.tables.append(Table(title, unit, scaled, baseline, note))
        return self.tables[-1]

    def target(self, text, value, rule, bound, unit="x"):
        self.targets.append(Target(text, value, rule, bound, unit))


@dataclass
class Report:
    environment: dict[str, str] = field(default_factory=dict)
    sections: dict[str, Section] = field(default_factory=dict)

    def as_json(self):
        data = asdict(self)
        for name, section in self.sections.items():
            saved = data["sections"][name]
            for table, entry in zip(section.tables, saved["tables"], strict=True):
                entry["medians"] = {label: table.median(label) for label in table.samples}
            for target, entry in zip(section.targets, saved["targets"], strict=True):
                entry["met"] = target.is_met
        return data

    def load(self, data):
        """Take in a saved run. Its scenarios replace those of the same name."""
        for name, value in data["environment"].items():
            known = self.environment.get(name)
            differs = name in ("Command", "Date", "Package", "Warning") and known not in (None, value)
            self.environment[name] = f"{known}; {value}" if differs else value
        for name, saved in data["sections"].items():
            tables = [Table(**_without(entry, "medians")) for entry in saved["tables"]]
            targets = [Target(**_without(entry, "met")) for entry in saved["targets"]]
            self.sections[name] = Section(**saved | {"tables": tables, "targets": targets})


def _without(entry, derived):
    return {name: value for name, value in entry.items() if name != derived}

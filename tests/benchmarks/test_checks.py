"""The benchmark's own arithmetic and checks. The scenarios run by `python -m tests.benchmarks`."""

import json
from xml.etree import ElementTree

import pytest

from .harness import arrivals
from .harness.arrivals import BenchmarkError
from .harness.clock import Flow
from .report.chart import chart
from .report.markdown import number, report_text
from .report.results import Report, Section, Target, percentile


@pytest.fixture
def report():
    section = Section()
    table = section.table(
        "Drain", "messages/s", {"ours": [9, 30, 10], "a <peer>": [4, 5, 3]}, scale=100, baseline="ours"
    )
    section.target("against the peer", table.ratio("ours", "a <peer>"), "at least", 2.5)
    section.target("the aim", table.ratio("ours", "a <peer>"), "at least", 4)
    return Report({"Machine": "any"}, {"drain": section})


def test_the_report_shows_medians_spread_ratios_and_results(report):
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in report_text(report).splitlines()]
    assert ["ours", "1,000", "900 to 3,000", "210%", "3", "1x"] in rows
    assert ["a <peer>", "400", "300 to 500", "50%", "3", "0.4x"] in rows
    assert ["against the peer", "2.5x", "at least 2.5x", "met"] in rows
    assert ["the aim", "2.5x", "at least 4x", "MISSED"] in rows


@pytest.mark.parametrize(
    ("rule", "results"),
    [("at least", [False, True, True]), ("at most", [True, True, False]), ("under", [True, False, False])],
)
def test_a_target_is_judged_without_rounding(rule, results):
    assert [Target("", value, rule, 2).is_met for value in (1.9999, 2, 2.0001)] == results


def test_percentiles_are_measured_values():
    values = list(range(200, 0, -1))
    assert [percentile(values, percent) for percent in (0, 50, 99, 100)] == [1, 100, 198, 200]


def test_a_flow_leaves_out_its_first_batch_and_all_before_it():
    flow = Flow()
    for total, moment in [(500, 60), (1_000, 60.5), (1_500, 62)]:
        flow.mark(total, moment)
    assert flow.rate == 500


def test_numbers_keep_three_digits():
    assert [number(value) for value in (0, 0.012345, 10, 99.96, 123456)] == ["0", "0.0123", "10", "100", "123,000"]


def test_a_saved_run_loads_as_it_was(report):
    loaded = Report()
    loaded.load(json.loads(json.dumps(report.as_json())))
    assert loaded == report


def test_bars_are_as_long_as_their_medians(report):
    svg = ElementTree.fromstring(chart(report.sections["drain"].tables, ours="ours", floor=None))
    widths = {group[0].text: float(group[1].get("width")) for group in svg.iterfind("{*}g")}
    assert widths["ours"] / widths["a <peer>"] == pytest.approx(2.5, abs=0.01)


def test_what_was_sent_passes_the_arrival_check_in_any_order():
    for sent in (2, 0, 1):
        arrivals.receive_json(json.dumps(arrivals.payload(sent)).encode())
    numbers = arrivals.take()
    assert list(numbers) == [2, 0, 1]
    arrivals.check(numbers, range(3))


@pytest.mark.parametrize(
    ("numbers", "complaint"),
    [
        ([], "3 missing, 0 repeated, 0 unknown"),
        ([0, 1, 2, 2], "0 missing, 1 repeated, 0 unknown"),
        ([0, 1, 1], "1 missing, 1 repeated, 0 unknown"),
        ([0, 1, 2, 7], "0 missing, 0 repeated, 1 unknown"),
    ],
)
def test_the_arrival_check_fails_on_a_lost_repeated_or_unknown_message(numbers, complaint):
    with pytest.raises(BenchmarkError, match=complaint):
        arrivals.check(numbers, range(3))


def test_the_order_check_fails_only_within_a_key():
    arrivals.check_order([1, 0, 3, 2], keys=2)
    with pytest.raises(BenchmarkError, match="Message 1 arrived after 3"):
        arrivals.check_order([0, 3, 1, 2], keys=2)

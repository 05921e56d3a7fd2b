"""Ratios, tables and the chart, on records made up for the purpose."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench.__main__ import main
from bench.chart import draw
from bench.report import format_report, make_report, missed_targets

PLAN = {"launches": 87, "arena_bytes": 100, "live_bytes": 100, "out_us": 1.0, "bound_us": 1.0}


def timed(runner, us, workload="bert_1x128", **more):
    return {"study": "compare", "workload": workload, "runner": runner, "us": us, "correct": True, **more}


def report_of(*records):
    return make_report(records, None, small=False, seconds=1)


def test_the_ratio_is_to_the_fastest_peer_that_is_right():
    report = report_of(
        timed("eager", 900),
        timed("reduce-overhead", 600),
        timed("compile-tuned", 100, correct=False),
        timed("eager", 5, workload="rope"),
        timed("tritonexec-tuned", 200, **PLAN),
        timed("tritonexec", 300, **PLAN),
    )
    ours = report["records"][-1]
    assert (ours["speedup"], ours["best_peer"]) == (2, "reduce-overhead")
    assert "WRONG" in format_report(report)


def test_a_wrong_answer_gets_no_ratio_no_bar_and_a_failing_status(tmp_path):
    report = report_of(timed("eager", 900), timed("tritonexec", 1, correct=False, **PLAN))
    assert "speedup" not in report["records"][1]
    assert draw(report) is None
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert main(["--show", str(tmp_path / "report.json")]) == 1


def test_missed_targets_are_named():
    moved = {"bytes_moved": 270e6, "copy_bytes_per_s": 3e12}
    _, default, tuned, rope = report_of(
        timed("eager", 180),
        timed("tritonexec", 100, **PLAN),
        timed("tritonexec-tuned", 100, **PLAN | {"launches": 88, "arena_bytes": 111}),
        timed("tritonexec", 100, "rope", **PLAN | moved | {"launches": 1}),
    )["records"]
    assert list(missed_targets(default)) == []
    assert list(missed_targets(tuned)) == ["87 launches", "arena within 10% of live", "2.00x"]
    assert rope["copy_share"] == pytest.approx(0.9)
    assert list(missed_targets(rope)) == ["97% of copy"]


def test_the_chart_draws_losses_to_scale_and_keeps_text_as_text():
    report = report_of(
        timed("eager", 100), timed("tritonexec", 200, **PLAN), timed("tritonexec-tuned", 50, **PLAN)
    )
    report["machine"]["gpu"] = "<b>A & B</b>"
    chart = ElementTree.fromstring(draw(report))
    loss, win = [float(each.get("width")) for each in chart if each.tag.endswith("rect")][-3:-1]
    assert win == 4 * loss
    assert "<b>A & B</b>" in "".join(chart.itertext())


def test_a_stored_report_still_reads(capsys):
    assert main(["--show", str(Path(__file__).parents[1] / "fixtures" / "bench_report_v1.json")]) == 0
    assert "| add_sub_4 " in capsys.readouterr().out


def test_a_foreign_file_is_refused(tmp_path):
    (tmp_path / "report.json").write_text('{"version": 2}')
    with pytest.raises(SystemExit, match="no benchmark report of version 1"):
        main(["--show", str(tmp_path / "report.json")])

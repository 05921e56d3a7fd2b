"""What runs when, within which limits, and what a second run does."""

import asyncio
import json
import sys

import pytest
import torch

from bench import __main__ as command
from bench import jobs
from bench.answers import as_tuple
from bench.jobs import Job, Limits, run_jobs
from bench.runners import RUNNERS
from bench.schedule import HEADLINES, QUICK, STUDIES, plan_jobs
from bench.workloads import WORKLOADS

EVERYTHING = [*WORKLOADS, *STUDIES]

# Stands in for a worker. In its turn it reports the state of each other worker: T is paused.
WORKER = """
import json, os, pathlib, sys, time
folder, name = pathlib.Path(sys.argv[1]), sys.argv[2]
(folder / name).write_text(str(os.getpid()))
time.sleep(600 if name == "endless" else 0.3)
print(json.dumps({"waiting": True}), flush=True)
input()
time.sleep(0.2)
stats = [pathlib.Path("/proc", each.read_text(), "stat") for each in folder.iterdir() if each.name != name]
print(json.dumps({"others": [each.read_text().split()[2] for each in stats if each.exists()]}), flush=True)
print(json.dumps({"finished": True}), flush=True)
"""


def test_the_headlines_come_first_and_each_workload_meets_each_runner_once():
    planned = plan_jobs(EVERYTHING, RUNNERS, "cuda", False)
    assert [(job.arguments["workload"], job.arguments["runners"]) for job in planned[: len(HEADLINES)]] == [
        (name, [*QUICK]) for name in HEADLINES
    ]
    pairs = [
        (job.arguments["workload"], name) for job in planned for name in job.arguments.get("runners", ())
    ]
    assert sorted(pairs) == sorted(
        (workload, runner)
        for workload, spec in WORKLOADS.items()
        for runner in RUNNERS
        if RUNNERS[runner].suits(spec)
    )
    assert len({job.label for job in planned}) == len(planned)


@pytest.mark.long
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_takes_no_more_memory_than_it_declares(name):
    with torch.device("meta"):
        module, make_inputs = WORKLOADS[name].make(False)
        inputs = make_inputs()
        outputs = () if WORKLOADS[name].is_model else as_tuple(module(*inputs))
    tensors = [*module.parameters(), *module.buffers(), *inputs, *outputs]
    assert sum(each.nbytes for each in tensors) <= WORKLOADS[name].gib * 2**30


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs stand-ins for jobs of these sizes. Returns what each saw of the others, and the jobs left."""

    async def start(pool, job):
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-S", "-c", WORKER, tmp_path / "workers", job.arguments["name"]),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
        )

    def run(limits, **sizes):
        records = []
        planned = [Job("a.study", {"name": name}, gib) for name, gib in sizes.items()]
        left = run_jobs(planned, limits, tmp_path, lambda record, _: records.append(record))
        return {each["job"]: each["others"] for each in records if each}, [job.label for job in left]

    (tmp_path / "workers").mkdir()
    monkeypatch.setattr(jobs._Pool, "_start", start)
    return run


def test_others_pause_while_one_is_timed_and_the_unfinished_are_left(run):
    assert run(Limits(2, seconds=5), endless=1, quick=1) == ({"study-quick": ["T"]}, ["study-endless"])


def test_jobs_that_do_not_fit_together_run_in_turn(run):
    seen, left = run(Limits(3, gib=16), first=9, second=9, too_large=20)
    assert seen == {"study-first": [], "study-second": [], "study-too_large": []} and not left


def test_a_second_run_goes_on_where_the_first_stopped(tmp_path, monkeypatch):
    def finishing(count):
        def run_jobs(planned, limits, logs, note):
            started.append([job.label for job in planned])
            for done, job in enumerate(planned[:count], 1):
                note(job.labelled(job.subject | {"us": 1.0}), planned[done:])
                assert job.label in [each["job"] for each in records() if "us" in each]
            return planned[count:]

        monkeypatch.setattr(command, "run_jobs", run_jobs)
        return command.main(["--interpret", "--output", str(tmp_path)])

    def records():
        return json.loads((tmp_path / "report.json").read_text())["records"]

    started = []
    assert [finishing(count) for count in (0, 3, 0, 2)] == [1, 0, 1, 0]
    assert started[0] == started[1] and started[2] == started[3] == started[0][3:]
    assert sum("us" in each for each in records()) == 5

    report = json.loads((tmp_path / "report.json").read_text())
    report["machine"]["sources"] = "other code"
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert finishing(1) == 0 and started[-1] == started[0]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command as far as one job past the headlines. Returns its status and records."""

    done = len(HEADLINES) + 1

    def bench(*arguments, outcome=lambda *_: {"us": 1.0}):
        def run_jobs(planned, limits, logs, note):
            for job in planned[:done]:
                for runner in job.arguments.get("runners", ()):
                    subject = {"workload": job.arguments["workload"], "runner": runner}
                    note(job.labelled(subject | outcome(*subject.values())), [])
            return planned[done:]

        monkeypatch.setattr(command, "run_jobs", run_jobs)
        status = command.main([*arguments, "--interpret", "--output", str(tmp_path)])
        return status, json.loads((tmp_path / "report.json").read_text())["records"]

    return bench


@pytest.mark.parametrize("peers_fit", [False, True])
def test_a_default_run_fails_if_it_timed_no_model(bench, peers_fit, capsys):
    def outcome(workload, runner):
        fits = not WORKLOADS[workload].is_model or (peers_fit and RUNNERS[runner].is_peer)
        return {"us": 1.0} if fits else {"skipped": "it does not fit"}

    assert bench(outcome=outcome)[0] == 1
    assert "No model was timed" in capsys.readouterr().err
    assert bench("rope", outcome=outcome)[0] == 0


def test_a_run_of_some_runners_neither_hides_the_others_nor_doubles_a_row(bench):
    some = "vit_1", "--runners", "eager", "tritonexec"
    for arguments in (some, (), some, ("vit_1", "--runners", "tritonexec")):
        status, records = bench(*arguments)
        rows = [each["runner"] for each in records if "us" in each and each["workload"] == "vit_1"]
        assert status == 0 and len(rows) == len(set(rows))
    assert set(QUICK) <= set(rows)


def test_models_that_failed_for_lack_of_a_package_are_tried_again_once_it_is_there(bench, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("bench.report._version", lambda package: None if package == "transformers" else "1")
        assert bench(outcome=lambda *_: {"failure": "ModuleNotFoundError"})[0] == 1
    monkeypatch.setattr("bench.report._version", lambda package: "1")
    assert bench()[0] == 0


@pytest.mark.long
def test_a_rehearsal_checks_answers_and_times_nothing(gpu, tmp_path, capsys):
    assert command.main(["bert_1x128", "--runners", *QUICK, "--output", str(tmp_path)]) == 0
    records = json.loads((tmp_path / "report.json").read_text())["records"]
    assert [(each["runner"], each["correct"]) for each in records] == [(name, True) for name in QUICK]
    assert not [key for each in records for key in each if key.endswith(("us", "_s"))]
    assert "nothing was timed" in capsys.readouterr().out

"""A task that raises, crashes or hangs spoils no other."""

import multiprocessing
import os
import signal
import time

import pytest

from rnngpu.bench.workers import OUT_OF_TIME, Failure, Task, run_alone, run_tasks

PATIENCE = 600.0  # for tasks that end by themselves


def outcomes(*calls, workers=1, **options):
    """Each call is a function, its arguments, and perhaps a `Task`'s last fields."""
    results = {}

    def task(index, function, arguments, seconds=PATIENCE, fresh=False):
        return Task(function, arguments, lambda got: results.update({index: got}), seconds, fresh)

    run_tasks((task(index, *call) for index, call in enumerate(calls)), workers, **options)
    assert multiprocessing.active_children() == []
    return [results[index] for index in range(len(calls))]


PID = (os.getpid, ())


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ((int, ("x",)), "ValueError: invalid literal"),
        ((os._exit, (7,)), "died with exit code 7"),
        ((signal.raise_signal, (signal.SIGKILL,)), "died with exit code -9"),
        ((signal.pause, (), 0.2), "stopped at its time limit"),
        ((open, (os.devnull,)), "cannot pickle"),
    ],
    ids=["raises", "exits", "is killed", "hangs", "gives what cannot be sent"],
)
def test_a_failure_is_named_and_the_next_task_gets_a_new_process(call, reason):
    first, second, failure, last = outcomes(PID, PID, call, PID)
    assert isinstance(failure, Failure)
    assert reason in failure.reason
    assert isinstance(last, int)
    assert os.getpid() != first == second != last


def test_a_crash_and_a_hang_leave_the_tasks_beside_them_alone():
    squares = [(pow, (number, 2)) for number in range(6)]
    hang, crash, *rest = outcomes((signal.pause, (), 0.5), (os._exit, (1,)), *squares, workers=3)
    assert isinstance(hang, Failure)
    assert isinstance(crash, Failure)
    assert rest == [0, 1, 4, 9, 16, 25]


def test_a_fresh_task_shares_its_process_with_no_other():
    before, fresh, after = outcomes(PID, (*PID, PATIENCE, True), PID)
    assert before == after != fresh


def test_the_deadline_ends_the_running_task_and_starts_no_more(tmp_path):
    calls = (signal.pause, ()), (os.mkdir, (tmp_path / "made",))
    assert outcomes(*calls, deadline=time.monotonic() + 0.2) == [OUT_OF_TIME] * 2
    assert list(tmp_path.iterdir()) == []


def test_with_one_worker_a_task_can_depend_on_the_last():
    results = [2]
    run_tasks(Task(pow, (results[-1], 2), results.append, PATIENCE) for _ in range(3))
    assert results == [2, 4, 16, 256]


def test_an_interrupt_leaves_no_worker_behind():
    def interrupt(result):
        raise KeyboardInterrupt

    tasks = [Task(signal.pause, (), print, PATIENCE), Task(*PID, interrupt, PATIENCE)]
    with pytest.raises(KeyboardInterrupt):
        run_tasks(tasks, 2)
    assert multiprocessing.active_children() == []


def test_a_lone_call_gives_its_result_or_raises():
    assert run_alone(pow, 2, 5) == 32
    with pytest.raises(RuntimeError, match="exit code 3"):
        run_alone(os._exit, 3)


def test_following_tasks_run_last_and_in_the_process_that_was_prepared():
    ended = []

    def noting(label, *then):
        return Task(os.getpid, (), lambda result: ended.append((label, result)), then=then)

    crash = Task(os._exit, (1,), lambda result: None)
    run_tasks([noting("a", noting("a1"), crash, noting("a2")), noting("b", noting("b1"))], 2)
    process = dict(ended)
    assert [label for label, _ in ended[2:]] == ["a1", "a2", "b1"]
    assert process["a"] == process["a1"] != process["b"] == process["b1"]
    assert process["a2"] not in (process["a"], process["b"])

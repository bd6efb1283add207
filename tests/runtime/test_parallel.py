"""Running tasks on threads."""

import signal
import subprocess
import sys
import threading
import time

import pytest

from tffs.runtime import cpus, exiting, gil, parallel


def test_tasks_run_once_each_on_as_many_threads_as_asked():
    together, threads = threading.Barrier(4, timeout=30), []

    def task():
        together.wait()
        threads.append(threading.current_thread())

    parallel.run([task] * 12, 4)
    assert (len(threads), len(set(threads))) == (12, 4)
    assert {thread for thread in threads if thread.is_alive()} == {threading.current_thread()}


@pytest.mark.parametrize(
    ("waited", "is_contended", "expected"), [(0, False, 1), (0, True, 2), (100, False, 4)]
)
def test_more_threads_start_only_for_tasks_that_wait(monkeypatch, waited, is_contended, expected):
    monkeypatch.setattr(gil, "is_contended", lambda: is_contended)
    monkeypatch.setattr(cpus.Stopwatch, "waiting", lambda self: waited)
    together, threads = threading.Barrier(expected, timeout=30), set()

    def task():
        together.wait()
        threads.add(threading.current_thread())

    parallel.run([bool] + [task] * 12, 4, at_first=1)
    assert len(threads) == expected


@pytest.mark.parametrize("exception", [KeyError, KeyboardInterrupt])
def test_a_failure_stops_new_tasks_and_waits_for_running_ones(exception):
    started, finished = threading.Event(), []

    def fail():
        started.wait()
        raise exception

    def slow():
        started.set()
        time.sleep(0.05)
        finished.append(1)

    with pytest.raises(exception):
        parallel.run([fail] + [slow] * 100, 2)
    assert 1 <= len(finished) < 100


def test_ctrl_c_while_waiting_for_a_thread_is_raised_once_its_task_has_ended():
    started, finished = threading.Event(), []

    def task():
        if threading.current_thread() is threading.main_thread():
            assert started.wait(10)
            return
        started.set()
        time.sleep(0.02)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        finished.append(1)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            parallel.run([task] * 2, 2)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert finished == [1]


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("is_piped", [False, True])
def test_no_task_runs_on_after_ctrl_c_while_a_thread_starts(monkeypatch, is_piped, has_begun):
    begun, steps, launches = threading.Event(), [], []

    def task():
        steps.append("began")
        begun.set()
        time.sleep(0.05)
        steps.append("ended")

    def launch_then_interrupt(function, arguments):
        launches.append(function)
        if has_begun:
            function()
            assert begun.wait(10)
        raise KeyboardInterrupt

    monkeypatch.setattr(parallel._thread, "start_new_thread", launch_then_interrupt)
    with pytest.raises(KeyboardInterrupt), parallel.Pipeline(1) as pipeline:
        pipeline.submit(task) if is_piped else parallel.run([task] * 2, 2)
    if not has_begun:
        launches[0]()
        begun.wait(0.1)
    assert steps[-2:] == (["began", "ended"] if has_begun else [])


def test_runs_nest():
    done = []
    parallel.run([lambda: parallel.run([lambda: done.append(1)] * 3, 2)] * 3, 2)
    parallel.run([], 2)
    assert len(done) == 9


def test_a_pipeline_gives_results_in_order_though_they_finish_out_of_order():
    second_is_done = threading.Event()
    with parallel.Pipeline(2) as pipeline:
        pipeline.submit(lambda: second_is_done.wait(30) and "first")
        pipeline.submit(lambda: second_is_done.set() or "second")
        pipeline.submit(lambda: 1 / 0)
        assert (len(pipeline), pipeline.take(), pipeline.take()) == (3, "first", "second")
        with pytest.raises(ZeroDivisionError):
            pipeline.take()


def test_a_pipeline_reuses_an_idle_thread_and_ends_it_on_leaving(monkeypatch):
    monkeypatch.setattr(parallel, "_IDLE_SECONDS", 3600)
    used = set()
    with parallel.Pipeline(4) as pipeline:
        for _ in range(20):
            pipeline.submit(threading.current_thread)
            used.add(pipeline.take())
    assert [thread.is_alive() for thread in used] == [False]


def test_a_pipeline_goes_on_after_its_idle_thread_has_ended():
    with parallel.Pipeline(1) as pipeline:
        for _ in range(2):
            pipeline.submit(threading.current_thread)
            (thread := pipeline.take()).join(30)
            assert not thread.is_alive()


def test_leaving_a_pipeline_cancels_its_pauses_and_drops_what_is_queued():
    before, started, ran = threading.active_count(), threading.Event(), []

    def wait_out_an_outage():
        started.set()
        parallel.run([lambda: parallel.pause(3600)] * 2, 2)

    with pytest.raises(KeyboardInterrupt), parallel.Pipeline(1) as pipeline:
        pipeline.submit(wait_out_an_outage)
        pipeline.submit(lambda: ran.append(1))
        started.wait()
        raise KeyboardInterrupt
    assert not ran and threading.active_count() <= before


def test_a_main_thread_that_ctrl_c_marked_as_ended_is_not_taken_for_an_exit(monkeypatch):
    monkeypatch.setattr(threading.main_thread(), "is_alive", lambda: False)
    assert exiting.run_in_background(bool)


def test_threads_work_in_an_exit_hook():
    script = """if True:
        import atexit
        from tffs.runtime import exiting, parallel

        @atexit.register
        def hook():
            with parallel.Pipeline(2) as pipeline:
                pipeline.submit(lambda: "piped")
                print(pipeline.take())
            print(exiting.run_in_background(lambda: print("inline")))

        exiting.run_in_background(lambda: parallel.pause(0.1) or print("waited for"))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["waited for", "piped", "inline", "False"], done.stderr


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/pod/job", {"pod/cpu.max": "150000 100000", "pod/job/cpu.max": "max 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        (
            "4:cpu,cpuacct:/docker/unseen",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
    ],
)
def test_a_containers_cpu_quota_is_found(tmp_path, membership, files, quota):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpus.cgroup_quota(str(tmp_path), str(tmp_path / "membership")) == quota


def test_the_caller_does_not_wait_for_a_thread_to_start(monkeypatch):
    """Beside a busy thread, each such wait takes 10 ms."""
    start, may_start = threading.Thread.start, threading.Event()

    def start_late(thread):
        assert may_start.wait(10)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_late)
    parallel.run([may_start.set] * 3, 3)
    may_start.clear()
    with parallel.Pipeline(2) as pipeline:
        pipeline.submit(may_start.is_set)
        may_start.set()
        assert pipeline.take()

"""A signal handler can interrupt every wait for a worker, and nothing else."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import rlfleet
from rlfleet.workers.backends import open_backend
from rlfleet.workers.backends.process import ProcessConnection
from rlfleet.workers.pool import Pool, Stream
from rlfleet.workers.waiting import Stop, cancel_stop, interruptible, request_stop


@pytest.fixture(autouse=True)
def handler():
    before = signal.signal(signal.SIGTERM, lambda *_: request_stop())
    yield
    signal.signal(signal.SIGTERM, before)
    cancel_stop()


def signaller(folder):
    """Its call number ``at`` signals the test's process, and waits for a file called ``go``."""
    caller = os.getpid()

    class Signaller:
        def __init__(self, index, generation):
            self.calls = 0

        def work(self, at):
            self.calls += 1
            if self.calls == at:
                os.kill(caller, signal.SIGTERM)
                while not (folder / "go").exists():
                    time.sleep(0.01)
            return self.calls

        def close(self):
            (folder / "closed").touch()

    return Signaller


def test_a_request_outside_a_wait_stops_each_later_wait_until_it_is_cancelled():
    request_stop()
    for _ in range(2):
        with pytest.raises(Stop), interruptible():
            pytest.fail("The block ran.")
    cancel_stop()
    with interruptible():
        pass
    request_stop()


def test_a_block_stays_interruptible_after_one_inside_it_ends():
    with pytest.raises(Stop), interruptible():
        with interruptible():
            pass
        request_stop()


def test_other_threads_are_not_stopped():
    def wait():
        with interruptible():
            return "finished"

    request_stop()
    with ThreadPoolExecutor() as threads:
        assert threads.submit(wait).result() == "finished"


WAITS = {
    "result": lambda pool: pool.workers[0].submit("work", 1).result(),
    "result with a timeout": lambda pool: pool.workers[0].submit("work", 1).result(3600),
    "map": lambda pool: pool.map("work", [(1,)]),
    "take": lambda pool: Stream(pool, "work", 1).take(1),
}


@pytest.mark.parametrize("backend", ["process", "inline"])
@pytest.mark.parametrize("wait", WAITS)
def test_a_signal_ends_the_wait_and_the_pool_still_closes(backend, wait, tmp_path):
    with Pool(open_backend(backend, 1), signaller(tmp_path), 1) as pool:
        with pytest.raises(Stop):
            WAITS[wait](pool)
        (tmp_path / "go").touch()
    assert (tmp_path / "closed").exists() and pool.faults == []


@pytest.mark.parametrize(("backend", "expected"), [("process", 3), ("inline", 4)])
def test_a_stream_loses_no_finished_result_to_an_interruption(backend, expected, tmp_path):
    with Pool(open_backend(backend, 1), signaller(tmp_path), 1) as pool:
        stream = Stream(pool, "work", 3)
        with pytest.raises(Stop):
            stream.take(3)
        cancel_stop()
        (tmp_path / "go").touch()
        assert stream.take(3) == [1, 2, expected]


@pytest.mark.slow
@pytest.mark.parametrize("nth_process", [1, 2, 3])
@pytest.mark.parametrize("moment", ["spawned", "pooled"])
def test_ctrl_c_as_the_constructor_starts_a_process_leaves_none(moment, nth_process, monkeypatch):
    owner = ProcessConnection if moment == "spawned" else Pool
    construct, started = owner.__init__, []

    def construct_and_interrupt(*args, **kwargs):
        construct(*args, **kwargs)
        started.append(args[0])
        if len(started) == nth_process:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(owner, "__init__", construct_and_interrupt)
    before = set(psutil.Process().children(recursive=True))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            rlfleet.PPO("CartPole-v1", workers=2, eval_workers=1)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert set(psutil.Process().children(recursive=True)) <= before

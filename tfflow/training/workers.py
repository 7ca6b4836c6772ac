"""A pool of worker processes. This module is also their program, and imports only the standard library.

`multiprocessing` is not used: forking is unsafe once TensorFlow has threads, and its other start methods run the
parent's script again, which may call `tfflow.main()` without a guard.
"""

import collections
import contextlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

_SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
_PENDING_CALLS_PER_WORKER = 3  # so that one slow call does not leave the other workers idle


class WorkerPool:
    """A context manager for `worker_count` processes.

    A worker exits when its stdin closes, so none outlives this process, even if that is killed.

    Attributes:
        failure_status: The exit status of a worker that stopped during a call, or None.
    """

    def __init__(self, worker_count: int) -> None:
        environment = os.environ | _SINGLE_THREAD_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # Ctrl-C interrupts only the parent
            )
            for _ in range(worker_count)
        ]
        self._idle_processes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for process in self._processes:
            self._idle_processes.put(process)
        self._executor = ThreadPoolExecutor(worker_count)
        self.failure_status: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        self._executor.shutdown(cancel_futures=True)
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError), process:  # closes its pipes and waits for it
                pass

    def _call_in_worker(self, call: Callable[[], Any]) -> Any:
        process = self._idle_processes.get()
        try:
            pickle.dump(call, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except EOFError, BrokenPipeError, pickle.UnpicklingError:
            self.failure_status = process.wait()
            raise
        finally:
            self._idle_processes.put(process)

    def run_calls[Result](self, calls: Iterable[Callable[[], Result]]) -> Iterator[Result]:
        """Yields the results of picklable `calls` in order, and runs only a few calls ahead of the consumer."""
        futures: collections.deque[Future[Result]] = collections.deque()
        for call in calls:
            futures.append(self._executor.submit(self._call_in_worker, call))
            if len(futures) >= _PENDING_CALLS_PER_WORKER * len(self._processes):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def _serve_calls() -> None:
    """Runs each pickled call from stdin, and writes its pickled result to the original stdout."""
    result_file = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's output would corrupt the results
    with contextlib.suppress(EOFError, BrokenPipeError), result_file:
        while True:
            call = pickle.load(sys.stdin.buffer)
            pickle.dump(call(), result_file)
            result_file.flush()


if __name__ == "__main__":
    _serve_calls()

"""Run jobs in forked processes, so that one which ends its process is blamed and the rest still run."""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

_PATIENCE_SECONDS = 900


class _Worker:
    def __init__(self, serve):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = context.Process(target=self._main, args=(serve, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def _main(self, serve, pipe):
        os.dup2(self.log.fileno(), 1)
        os.dup2(self.log.fileno(), 2)
        try:
            for outcome in serve(iter(pipe.recv, None)):
                pipe.send(outcome)
        except BaseException:
            traceback.print_exc(limit=-3)
        os._exit(1)

    def begin(self, job):
        self.job, self.deadline = job, time.monotonic() + _PATIENCE_SECONDS
        self.log.seek(0)
        self.log.truncate()
        self.pipe.send(job)

    def outcome(self):
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            pass
        self.end()
        self.log.seek(0)
        said = " | ".join(self.log.read().decode(errors="replace").splitlines()[-3:])[-600:]
        return {"crashed": [f"exit code {self.process.exitcode}: {said}"]}

    def end(self):
        self.process.kill()
        self.process.join()


def run(serve, jobs, count):
    """Yield each job with its outcome. In a worker, `serve` turns an iterator of jobs into one of outcomes."""
    gc.freeze()  # A collection would write to every page that the workers share.
    waiting, idle, busy = list(reversed(jobs)), [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                busy.append(idle.pop() if idle else _Worker(serve))
                busy[-1].begin(waiting.pop())
            ready = wait([worker.pipe for worker in busy], timeout=10)
            for worker in [each for each in busy if each.pipe in ready or time.monotonic() > each.deadline]:
                busy.remove(worker)
                outcome = worker.outcome()
                idle += [worker] * worker.process.is_alive()
                yield worker.job, outcome
    finally:
        for worker in idle + busy:
            worker.end()

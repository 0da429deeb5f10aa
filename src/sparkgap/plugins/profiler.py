"""A trace of the host and the XLA devices, for Trainer and Fabric alike."""

import os
from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from typing_extensions import Self, override

from sparkgap.backends import xla
from sparkgap.engines import traces

from .namespace import Profiler, rank_zero_info


class XLAProfiler(Profiler):
    """Writes a trace that TensorBoard and Perfetto open, with Lightning's hooks and the compiled programs named in it.

    A Trainer records `batches` batches of each run, after the first `skip`. With Fabric, use it in a `with` statement,
    which records its whole block. The trace goes below `dirpath`, which is by default the Trainer's `log_dir`, or
    else the working directory.
    """

    def __init__(self, dirpath: str | Path | None = None, *, skip: int = 0, batches: int = 20) -> None:
        super().__init__(dirpath)
        self._recording: ExitStack | None = None
        self._spans: defaultdict[str, list[AbstractContextManager[Any]]] = defaultdict(list)
        self._done = 0
        for name, value, least in (("skip", skip, 0), ("batches", batches, 1)):
            if type(value) is not int or value < least:
                raise ValueError(f"{name}={value!r} is not valid. Pass a whole number of batches, at least {least}.")
        self.skip, self.batches = skip, batches

    def __enter__(self) -> Self:
        self._stage = None
        self._record()
        return self

    def __exit__(self, *_: Any) -> None:
        self.finish()

    @override
    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        super().setup(stage, local_rank, log_dir)
        self._done = 0
        self._follow_batches()

    @override
    def start(self, action_name: str) -> None:
        if self._stage and action_name.endswith("_next"):  # A loop is about to fetch a batch.
            self._follow_batches()
        if self._recording:
            self._spans[action_name].append(span := traces.label(action_name))
            span.__enter__()

    @override
    def stop(self, action_name: str) -> None:
        if spans := self._spans.get(action_name):
            spans.pop().__exit__(None, None, None)
        steps = (".training_step",) if self._stage == "fit" else (".validation_step", ".test_step", ".predict_step")
        self._done += action_name.startswith("[Strategy]") and action_name.endswith(steps)

    @override
    def teardown(self, stage: str | None) -> None:
        self.finish()
        super().teardown(stage)

    def finish(self) -> None:
        """Write the trace, if one is being recorded."""
        recording, self._recording = self._recording, None
        if recording:
            self._spans.clear()
            recording.close()
            rank_zero_info(f"sparkgap: a trace is in {os.path.join(self._folder, 'plugins', 'profile')}")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recording": None, "_spans": defaultdict(list)}

    @property
    def _folder(self) -> str:
        return os.path.abspath(os.path.expanduser(self.dirpath or "."))

    def _follow_batches(self) -> None:
        if not self.skip <= self._done < self.skip + self.batches:
            self.finish()
        elif not self._recording:
            self._record()

    def _record(self) -> None:
        if "://" in str(self.dirpath):
            raise ValueError(f"A trace cannot be written to {self.dirpath!r}. Pass XLAProfiler a local folder.")
        library = xla.library()
        os.makedirs(self._folder, exist_ok=True)  # A folder that cannot be made fails now, and not after the work.
        with ExitStack() as stack:
            stack.enter_context(traces.labelling(library.label))
            stack.enter_context(traces.for_perfetto(self._folder))
            stack.enter_context(library.recording(self._folder))
            self._recording = stack.pop_all()

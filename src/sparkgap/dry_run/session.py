"""Judge one module and batch on any number of slices and batch sizes, with one pair of child processes."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from importlib import util
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import Module
from typing_extensions import Self

from sparkgap.backends import xla
from sparkgap.cluster import batching
from sparkgap.cluster import sharding as shardings
from sparkgap.core import matmul
from sparkgap.dry_run import chips
from sparkgap.dry_run.result import Preflight
from sparkgap.dry_run.worker import Worker, WorkerError
from sparkgap.engines.exported import Settings, Step, Verdict

DEFAULT_TIMEOUT = 1800.0
MAX_BATCH_SIZE = 2**24
# The flags with which torch_xla starts the compiler on a TPU, and which change its programs.
_LIBTPU_FLAGS = (
    "--xla_latency_hiding_scheduler_rerun=1 --xla_tpu_prefer_async_allgather_to_allreduce=true "
    "--xla_tpu_enable_flash_attention=false"
)


@dataclasses.dataclass(frozen=True)
class Question:
    tpu: str = "v5e-1"
    precision: str = "32-true"
    sharding: str = "data"
    mesh: Mapping[str, int] | None = None
    rules: shardings.Rules | None = None
    split_batches: bool = False

    def __post_init__(self) -> None:
        shardings.Sharding(self.sharding, self.mesh, self.rules, chips.named(self.tpu).chips)
        if not isinstance(self.split_batches, bool):
            raise ValueError(f"split_batches={self.split_batches!r} is not valid. Pass True or False.")


class Session:
    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 10**6:
            raise ValueError(
                f"timeout={timeout!r} is not valid. Pass a number of seconds, such as {DEFAULT_TIMEOUT:g}."
            )
        if missing := [name for name in ("libtpu", "jax", "cloudpickle") if not util.find_spec(name)]:
            raise ModuleNotFoundError(
                f"Preflight needs {' and '.join(missing)}. On Linux x86-64, run pip install 'sparkgap[jax-tpu]', or "
                "for the torch_xla engine pip install 'sparkgap[preflight]'",
                name=missing[0],
            )
        self._timeout = timeout
        self._tracer = Worker("sparkgap.dry_run.tracer", "tracing the step", {"TPU_ACCELERATOR_TYPE": "none"})
        own_flags = _LIBTPU_FLAGS if xla.engine_name() == "torch_xla" else ""
        flags = f"{own_flags} {os.environ.get('LIBTPU_INIT_ARGS', '')}".strip()
        self._compiler = Worker("sparkgap.dry_run.compiler", "compiling", {"LIBTPU_INIT_ARGS": flags})
        self._limits: dict[str, int] = {}

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="sparkgap-preflight-")
        self._path = os.path.join(self._folder.name, "subject.pt")
        return self

    def __exit__(self, *_: object) -> None:
        self._tracer.stop()
        self._compiler.stop()
        self._folder.cleanup()

    def load(self, module: Module, batch: Any) -> None:
        """Hand over a copy of what is to be judged."""
        self._rows = batching.rows_of(batch)
        self._has_values = not any(tensor.is_meta for tensor in chain(module.parameters(), module.buffers()))
        try:
            _save((module, batch), self._path)
        except OSError:
            raise
        except Exception as error:
            raise ValueError(
                f"Preflight works on a copy in another process, and {type(module).__name__} or its batch cannot be "
                f"pickled ({error}). Make such attributes in setup(), or leave them out in __getstate__."
            ) from error

    def judge(self, question: Question, batch_size: int | None = None) -> Preflight:
        target, size = chips.named(question.tpu), batch_size or self._rows
        factor = target.hosts if question.split_batches else target.chips
        if size is None and factor > 1:
            raise ValueError(
                f"The global batch on {target.name} is {factor} batches, and this one has no tensor to tell its size. "
                "Pass tensors in lists, dictionaries or dataclasses."
            )
        self._compiler.start()  # It loads while the step is traced.
        step = self._trace(question, target, size and size * factor)
        if target.chip.name not in self._limits:
            self._limits[target.chip.name] = self._compiler.call(self._timeout, "limit", target)
        verdicts = [self._compiler.call(self._timeout, "judge", each, step.mesh, target) for each in step.programs]
        result = _summary(target, step, verdicts, self._limits[target.chip.name], size, size and size * factor)
        result.remedies = [] if result.fits else list(_remedies(question, result))
        return result

    def search(self, question: Question, progress: Callable[[Preflight], None]) -> Preflight:
        """Find a batch size that fits while the next does not."""
        if self._rows is None:
            raise ValueError("The batch holds no tensor, so it has no size to vary. Pass tensors, one row per sample.")
        fitting: list[Preflight] = []
        low, high, size = 0, MAX_BATCH_SIZE + 1, self._rows
        while high - low > 1:
            result = self.judge(question, size)
            progress(result)
            if result.fits:
                low, fitting = size, [*fitting, result]
            else:
                high = size
            size = _next_size(fitting, low, high, result)
        return dataclasses.replace(fitting[-1] if fitting else result, max_batch_size=low)

    def _trace(self, question: Question, target: chips.Slice, rows: int | None) -> Step:
        layout = (question.sharding, question.mesh, question.rules, target.chips)
        request = (self._path, Settings(question.precision, *layout, matmul.precision()), rows)
        try:
            return self._tracer.call(self._timeout, "trace", *request, False)
        except WorkerError as error:
            if not self._has_values:
                raise WorkerError(
                    "The step cannot be traced without values, and a module on the meta device has none. If it reads "
                    f"tensors or uses an operator that XLA lacks, try a smaller module with real weights.\n{error}"
                ) from None
        # It may need values, as an operator that runs on the CPU does. Its own errors show this way too.
        return self._tracer.call(self._timeout, "trace", *request, True)


def _save(subject: tuple[Module, Any], path: str) -> None:
    import cloudpickle

    class Scopes:
        """Stands for the globals of the functions that have been pickled by value, which comes before it."""

        def __init__(self) -> None:
            self.of: Any = None

        def __reduce__(self) -> Any:
            return list, (list(self.of.globals_ref.values()),)

    class Pickler(cloudpickle.Pickler):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            scopes.of = self

    scopes = Scopes()
    torch.save(
        (*subject, scopes),
        path,
        pickle_module=SimpleNamespace(__name__="cloudpickle", Pickler=Pickler),
        pickle_protocol=4,
    )


def _summary(
    target: chips.Slice, step: Step, verdicts: list[Verdict], limit: int, size: int | None, rows: int | None
) -> Preflight:
    """A step may be several programs, one after the other. The largest decides the memory."""
    needs = [verdict.used + program.idle_bytes for verdict, program in zip(verdicts, step.programs, strict=True)]
    peak, compiled = verdicts[needs.index(max(needs))], all(verdict.compiled for verdict in verdicts)
    state = step.parameter_bytes + step.optimizer_bytes
    used = max(*needs, state + peak.temporaries, 0 if compiled else limit + 1)
    bounds = [max(each.flops / target.chip.flops, each.traffic / target.chip.bandwidth) for each in verdicts]
    return Preflight(
        tpu=target.name,
        chips=target.chips,
        batch_size=size,
        global_batch_size=rows,
        fits=used <= limit,
        hbm_bytes=used,
        parameter_bytes=step.parameter_bytes,
        optimizer_bytes=step.optimizer_bytes,
        temporary_bytes=peak.temporaries,
        other_bytes=used - state - peak.temporaries,
        hbm_limit_bytes=limit,
        excess_bytes=max(0, used - limit),
        aliased_bytes=sum(verdict.aliased for verdict in verdicts) if compiled else None,
        flops=sum(verdict.flops for verdict in verdicts) if compiled else None,
        min_step_seconds=sum(bounds) if compiled else None,
        fallbacks=step.report.fallbacks,
        notes=step.report.notes,
        cpu_operators=sorted(step.report.cpu_operators),
    )


def _remedies(question: Question, result: Preflight) -> Iterator[str]:
    # Gradients are as large as the parameters, whatever the batch.
    batch_matters = 2 * result.parameter_bytes + result.optimizer_bytes < result.hbm_limit_bytes
    if batch_matters:
        yield "use a smaller batch with accumulate_grad_batches, or activation checkpointing."
    if question.sharding != "fsdp":
        yield "pass sharding='fsdp'" + (" on a slice of several chips." if result.chips == 1 else ".")
    if question.precision == "32-true":
        yield f"pass precision={'bf16-mixed' if batch_matters else 'bf16-true'!r}."
    yield "take chips with more memory" + (", or more of them." if question.sharding == "fsdp" else ".")


def _next_size(fitting: list[Preflight], low: int, high: int, last: Preflight) -> int:
    """Grow along the line through the last two results until a size fails, and bisect from then on."""
    guess = (low + high) // 2
    if high > MAX_BATCH_SIZE:
        guess = 8 * low
        if len(fitting) > 1 and (growth := last.hbm_bytes - fitting[-2].hbm_bytes) > 0:
            samples = low - (fitting[-2].batch_size or 0)
            guess = min(64 * low, int(1.1 * (low + samples * (last.hbm_limit_bytes - last.hbm_bytes) / growth)))
    return max(low + 1, min(guess, high - 1))

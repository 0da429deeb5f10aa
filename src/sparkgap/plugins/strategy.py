"""What all strategies have in common, on any device and for Trainer or Fabric."""

import copy
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor

from sparkgap.backends import catalogue
from sparkgap.core.environment import ignoring_warnings
from sparkgap.report.record import Report
from sparkgap.state import agreement, placement

from . import checkpoint_io as checkpoint_ios
from . import pickles
from . import precision as precisions
from .accelerator import DeviceAccelerator, named
from .namespace import CheckpointIO, MisconfigurationException, rank_zero_warn
from .private.connectors import Flags
from .run import Run
from .topology.base import Topology
from .topology.processes import Processes

if TYPE_CHECKING:
    from sparkgap.replay.reduction import Reducer

_T = TypeVar("_T")


class DeviceStrategy:
    """Holds a backend (in its accelerator), a topology and, during a run, an engine. It precedes Lightning's class."""

    exported_by: ClassVar[tuple[str, ...]]
    strategy_name: str
    accelerator_class: ClassVar[type[DeviceAccelerator]]
    _topology_class: ClassVar[type[Topology]]
    _precision_class: ClassVar[Any] = None
    """None stands for Lightning's own plug-ins."""
    _plugins: ClassVar[Any]
    """The package that has those."""
    _precision_attribute: ClassVar[str]
    _of_run: ClassVar[tuple[str, ...]]
    """The attributes that are None after teardown and in a pickle."""

    starts_processes: ClassVar[bool] = False
    debug = False
    replay: bool | str = False
    compile = False
    state_dict_type = "full"
    _parallel_devices: Any = ()
    _run: Run | None = None

    def __init__(self, accelerator: Any, io: Any, precision: Any, options: dict[str, Any], /, **arguments: Any) -> None:
        """`options` become attributes, and `arguments` are for the topology."""
        vars(self).update(options)
        if not isinstance(self.replay, bool) and self.replay != "require":
            raise ValueError(f"replay={self.replay!r} is not valid. Pass True, False or 'require'.")
        if not isinstance(self.compile, bool):
            raise ValueError(f"compile={self.compile!r} is not valid. Pass True or False.")
        if self.state_dict_type not in ("full", "sharded"):
            raise ValueError(f"state_dict_type={self.state_dict_type!r} is not valid. Pass 'full' or 'sharded'.")
        self._cleanup, self._report = ExitStack(), Report()
        self.accelerator = accelerator or self.accelerator_class()
        self.accelerator_class.backend.require()
        for name in ("compile", "replay") if not self.accelerator.backend.always_compiles else ():
            if getattr(self, name) and self.accelerator.backend.is_lazy():
                raise MisconfigurationException(
                    f"{name}={getattr(self, name)!r} needs Gaudi's eager mode, and this process is in lazy mode. "
                    f"Set PT_HPU_LAZY_MODE=0 before Python starts, or pass {name}=False."
                )
        if self.replay and not self.accelerator.backend.can_replay:
            raise MisconfigurationException(f"replay={self.replay!r} is not possible on this device. Leave it out.")
        self._topology = self._topology_class(self)
        self._default_checkpoint_io = checkpoint_ios.XLACheckpointIO()
        self._flag_precision = precisions.for_flag(self, "32-true")
        for_lightning = {self._precision_attribute: precision, **self._topology.configure(**arguments)}
        self._stock.__init__(accelerator=self.accelerator, **for_lightning)
        self.checkpoint_io = io

    @classmethod
    def names(cls) -> dict[str, dict[str, Any]]:
        """The values of `strategy=` that mean this class beside its accelerator, each with the arguments it implies."""
        return {cls.strategy_name: {}, **cls._topology_class.aliases}

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, arguments in cls.names().items():
            if not name.startswith("ddp"):  # Those stay Lightning's, for other accelerators.
                strategy_registry.register(name, cls, description=cls.__name__, override=True, **arguments)

    def report(self) -> Report:
        """Say which steps were replayed and traced and why, what was compiled, and where the time went."""
        if not self.accelerator.backend.always_compiles and not self.replay:
            can_replay = self._topology.can_replay and self.accelerator.backend.can_replay
            remedy = "Pass it replay=True, or use a profiler" if can_replay else "Use a profiler"
            raise RuntimeError(f"This {type(self).__name__} replays nothing, so it keeps no report. {remedy}.")
        if self._run and self._run.session:
            self._run.session.watch.update()
        return copy.deepcopy(self._report)

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        if not isinstance(accelerator, self.accelerator_class):
            raise TypeError(
                f"{type(self).__name__} cannot run on {type(accelerator).__module__}.{type(accelerator).__name__}. "
                f"Leave the accelerator out, or pass {self.exported_by[0]}.{self.accelerator_class.__name__}()."
            )
        self._accelerator: Any = accelerator

    @property
    def checkpoint_io(self) -> CheckpointIO:
        return self._checkpoint_io or self._default_checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO | None) -> None:
        if io is not None and self._precision_class:
            checkpoint_ios.check(self, io)
        checkpoint_ios.fill_wrappers(io, self._default_checkpoint_io)
        self._checkpoint_io: CheckpointIO | None = io

    @property
    def root_device(self) -> torch.device:
        # Lightning asks at every batch, and the backend would look for its library each time.
        return self._run.engine.device if self._run and self._run.session else self._topology.root_device

    @property
    def parallel_devices(self) -> Any:
        return self._parallel_devices

    @parallel_devices.setter
    def parallel_devices(self, devices: Any) -> None:
        self._parallel_devices = self._topology.choose(devices)
        if devices and self.accelerator.backend.always_compiles and self.accelerator.backend.kind() == "TPU":
            # Lightning recognises only its own accelerator, and is about to warn that the TPU is idle.
            self._cleanup.enter_context(ignoring_warnings("TPU available but not used"))

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self._topology.hosts:
            self._topology.gather(None)
        else:
            self._stock.barrier(name, *args, **kwargs)

    def broadcast(self, obj: _T, src: int = 0) -> _T:
        return (self._topology.hosts or self._stock).broadcast(obj, src)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor if self._topology.hosts else self._stock.all_gather(tensor, group, sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return self._topology.vote(decision, all)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self._stock.is_global_zero:
            checkpoint_ios.for_path(self.checkpoint_io, filepath).remove_checkpoint(filepath)

    def adapt_launcher(self) -> None:
        if isinstance(self._topology, Processes):
            self._topology.adapt(self._stock.launcher)

    def join_group(self, backend: str, timeout: Any) -> None:
        assert isinstance(self._topology, Processes)
        self._topology.join(backend, timeout, self._start)

    def setup_distributed(self) -> None:
        getattr(self._stock, "set_world_ranks" if hasattr(self._stock, "set_world_ranks") else "_set_world_ranks")()
        self.join_group(vars(self)["_process_group_backend"], vars(self)["_timeout"])

    def determine_ddp_device_ids(self) -> None:
        """With ids, DDP opens a CUDA stream, and passes `init_process_group` an argument that Gaudi's does not take."""

    _setup_distributed, _determine_ddp_device_ids = setup_distributed, determine_ddp_device_ids  # Fabric's names.

    def _configure_launcher(self) -> None:
        self._stock._configure_launcher()
        self.adapt_launcher()

    def __getstate__(self) -> dict[str, Any]:
        state = getattr(self._stock, "__getstate__", lambda: vars(self))()
        state = {**state, **dict.fromkeys(self._of_run), "_cleanup": ExitStack()}
        if devices := state.get("_parallel_devices"):  # Only a process that has started JAX knows its device's name.
            state["_parallel_devices"] = [torch.device(self.accelerator.backend.device_type, d.index) for d in devices]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(self._stock, "__setstate__", vars(self).update)(state)
        if "_topology" not in state:
            pickles.migrate(self)

    @property
    def _stock(self) -> Any:
        """This strategy as Lightning's base class has it."""
        return super()

    @property
    def _reducer(self) -> "Reducer | None":
        """What stands in the place of DistributedDataParallel under replay."""
        return self._run.session.reducer if self._run and self._run.session else None

    def _adapt_flags(self, flags: Flags) -> None:
        """A library that builds the Trainer passes its own idea of `accelerator="auto"` beside the user's strategy."""
        given, own = flags["accelerator"], self.accelerator
        given = catalogue.ALIASES.get(given, given) if isinstance(given, str) else given
        if isinstance(given, str) and given in catalogue.DEVICES and given != own.backend.device_type:
            given = named(given)
        if isinstance(given, DeviceAccelerator):
            self.accelerator = given
        elif not isinstance(given, str):
            return
        elif given not in ("auto", own.backend.device_type):
            rank_zero_warn(
                f"accelerator={given!r} has no effect: {type(self).__name__} runs on {own.name()!r} devices."
            )
            if self._topology_class.drives_several and flags["devices"] in (1, [0]):  # That counted the other kind.
                flags["devices"] = "auto"
        flags["accelerator"] = "auto"
        self.accelerator._adapt_flags(flags)

    def _precision_for(self, flag: str, chosen: Any) -> Any:
        """The plug-in for a Trainer's or Fabric's `precision=` and `plugins=`."""
        if chosen is None:
            self._flag_precision = precisions.for_flag(self, flag)
        elif flag not in ("32-true", chosen.precision):
            raise MisconfigurationException(
                f"The strategy has precision {chosen.precision!r}, which contradicts precision={flag!r}. Pass only one."
            )
        return chosen or self._flag_precision

    def _precision_to_hold(self, plugin: Any) -> Any:
        """Lightning ignores `precision=` if the strategy holds a plug-in, so the last flag's is kept out of sight."""
        if plugin is None or plugin is self._flag_precision:
            return None
        precisions.check(self, plugin)
        return plugin

    def _start(self) -> Run:
        if self._run is None:
            try:
                self._run = Run(self._topology, self._cleanup, self._report, self.replay, self.debug)
            except BaseException:
                self._cleanup.close()
                raise
        return self._run

    def _stop(self) -> None:
        vars(self).update(dict.fromkeys(self._of_run))
        self._cleanup.close()

    def _read(self, path: str | Path, weights_only: bool | None) -> dict[str, Any]:
        return checkpoint_ios.for_path(self.checkpoint_io, path).load_checkpoint(path, weights_only=weights_only)

    def _write(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any) -> None:
        run, io = self._run, self.checkpoint_io
        with run.blaming("work for a checkpoint") if run else ExitStack():
            if self.state_dict_type == "sharded":
                checkpoint_ios.check_for_shards(io, storage_options)
                return self._topology.save_shards(checkpoint, str(path), run.engine if run else None)
            checkpoint = self._topology.gathered(checkpoint)
            # A wrapper may write from another thread, by when the device's tensors have changed.
            if run:
                run.engine.flush()
            checkpoint = (
                placement.host_copy(checkpoint, run.engine.download) if run else checkpoint_ios.on_host(checkpoint)
            )
        write = partial(io.save_checkpoint, checkpoint, path, storage_options=storage_options)
        agreement.together(self._topology.gather, write if self._stock.is_global_zero else lambda: None)

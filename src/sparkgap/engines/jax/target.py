"""Where programs run. All transfers, compiles and launches pass through here."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import SingleDeviceSharding
from torch import Tensor

from sparkgap.cluster.spec import Spec
from sparkgap.engines.base import DeviceLost
from sparkgap.engines.jax import arrays, cache, merges, tensors
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.stages import Stages
from sparkgap.engines.jax.tensors import Form

Shapes = Collection[tuple[int, ...]]
# With excess precision, XLA would drop a rounding to bfloat16 that the user asked for.
_OPTIONS = {"xla_allow_excess_precision": False}
_YNN_KERNELS = "xla_cpu_experimental_ynn_fusion_type"
_CPU_OPTIONS = {
    "xla_cpu_enable_fast_min_max": False,  # It drops NaN in `max`, and so in relu and clipping.
    _YNN_KERNELS: "",  # Its fusions are slower than XLA's own loops.
}
_BY_ROWS = Layout(major_to_minor=(0, 1))


class Target:
    """One device."""

    is_mesh = False
    is_lasting = True
    """Whether its programs may serve later runs."""
    latest: Sequence[Form] = ()
    """The results of the latest launch. A failure shows only when one is read."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = list(devices)
        self.platform: str = devices[0].platform
        self.whole: Any = SingleDeviceSharding(devices[0])
        """The sharding of an array that each device holds all of."""

    @property
    def is_plain_cpu(self) -> bool:
        """Some lowerings have another form for one device of the CPU backend."""
        return self.platform == "cpu" and len(self.devices) == 1

    def sharding(self, spec: Spec, shape: Sequence[int]) -> Any:
        return self.whole

    def holds(self, sharding: Any) -> bool:
        """An earlier run may have left an array on other devices."""
        return bool(sharding == self.whole)

    def is_split(self, sharding: Any) -> bool:
        return sharding is not None and not sharding.is_fully_replicated

    def constrained(self, array: Array, sharding: Any) -> Array:
        return array

    def shared(self, array: Array, is_image: bool = False) -> Array:
        """For a result that several operators read. An image is kept as convolutions take it, with its channels last.

        The CPU backend would compute it again within each of them, and so too the chain of residuals that leads to it.
        """
        if not self.is_plain_cpu or array.size <= 1:
            return array
        if is_image:
            return jnp.moveaxis(self.shared(jnp.moveaxis(array, 1, -1)), -1, 1)
        # Left to itself, XLA orders the dimensions in a way of its own, and copies on both sides of the barrier.
        rows = array if array.ndim == 1 else with_layout_constraint(array.reshape(-1, array.shape[-1]), _BY_ROWS)
        return jax.lax.optimization_barrier(rows).reshape(array.shape)

    def staged(self, tensor: Tensor) -> Array:
        """What `put` or a launch takes for a host tensor, which is free to change afterwards."""
        return arrays.from_tensor(tensor)

    def put(self, values: Sequence[Array], shardings: Sequence[Any]) -> list[Array]:
        with jax.enable_x64(True):
            return jax.device_put(list(values), list(shardings))

    def fetch(self, values: Sequence[Array]) -> list[np.ndarray[Any, Any]]:
        on_device = [array for array in values if not isinstance(array, np.ndarray)]
        for array in on_device if len(on_device) > 1 and self.platform != "cpu" else ():
            array.copy_to_host_async()
        for array in on_device:
            array.block_until_ready()  # It raises a program's error. On the CPU backend, the read would hang instead.
        return list(map(np.asarray, values))

    def compile(
        self,
        function: Callable[..., Sequence[Array]],
        forms: Sequence[Form],
        origins: Sequence[int],
        donated: Collection[int],
        results: Sequence[Form],
        weights: Shapes | None = None,
        early: Sequence[int] = (),
    ) -> "Executable":
        """The first results take the place of the arguments at `origins`, and lie as they do.

        XLA gives the n-th donated buffer of a size to the n-th such result, so the donated ones lead, in order.
        `weights` has the shapes of those that a step trains, and is None for work that is traced.
        `early` has the positions, in order, of the results that the host is likely to wait for.
        """
        given, wanted = self._shardings(forms, origins, results, weights)
        with arrays.settings():
            whole = traced(function, forms, given, wanted, donated)
            if early and self.is_plain_cpu and not self.is_mesh and (stages := Stages(whole.jaxpr, early)).pay_off():
                program, chosen = stages.launcher(*self._compiled(stages.lower(self.whole, donated))), wanted
            else:
                (single,) = self._compiled([whole.lower()])
                program, chosen = single, single.output_shardings
        shardings = [asked or self._plain(got) for asked, got in zip(wanted, chosen, strict=True)]
        strays = {i: sharding for i, sharding in enumerate(given) if sharding != forms[i].sharding}
        return Executable(self, program, strays, list(map(placed, results, shardings)))

    def _compiled(self, stages: Sequence[Any]) -> list[Any]:
        return cache.compiled(stages, self.devices, self._options(stages))

    def _options(self, stages: Sequence[Any]) -> dict[str, Any]:
        options: dict[str, Any] = _OPTIONS | (_CPU_OPTIONS if self.platform == "cpu" else {})
        may_hang = self.platform == "cpu" and jax.__version_info__ >= (0, 11)
        if may_hang and any("stablehlo.fft" in stage.as_text() for stage in stages):
            # It hangs once each thread of its pool is in an FFT. Other programs keep the option, which compiles faster.
            options["xla_cpu_multi_thread_eigen"] = False
        if self.is_plain_cpu:
            options[_YNN_KERNELS] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"  # These alone are faster than XLA's own.
            # That pass would take out the barriers of `shared` before fusion. The option replaces the user's flag.
            others = re.findall(r"--xla_disable_hlo_passes=['\"]?([\w,.-]+)", os.environ.get("XLA_FLAGS", ""))
            options["xla_disable_hlo_passes"] = ",".join([*others, "cse_barrier_expander"])
        return options

    def try_out(self, function: Callable[..., Any], kinds: Sequence[Any]) -> None:
        """Raise the compiler's error, if it has one for this function."""
        with arrays.settings():
            jax.jit(function, in_shardings=self.whole).lower(*kinds).compile()

    def _shardings(
        self, forms: Sequence[Form], origins: Sequence[int], results: Sequence[Form], weights: Shapes | None
    ) -> tuple[list[Any], list[Any]]:
        given = [form.sharding if self.holds(form.sharding) else self.whole for form in forms]
        return given, [given[origin] for origin in origins] + [self._lying(f, weights) for f in results[len(origins) :]]

    def _lying(self, result: Form, weights: Shapes | None) -> Any:
        """The sharding of a new result, or None to let XLA choose."""
        return self.whole

    def _plain(self, sharding: Any) -> Any:
        return sharding

    def lost(self, error: Exception, forms: Sequence[Form] = ()) -> DeviceLost:
        figures = next(each for each in self.devices if each.process_index == jax.process_index()).memory_stats() or {}
        sizes = {
            "the latest program's results take": sum(form.nbytes for form in forms or self.latest),
            "the device has in use": figures.get("bytes_in_use"),
            "its limit is": figures.get("bytes_limit"),
        }
        known = ", ".join(f"{name} {size / 2**20:,.0f} MB" for name, size in sizes.items() if size)
        return DeviceLost.after(str(error).strip(), f"In sizes, {known}. " if known else "")


class Executable:
    def __init__(self, target: Target, program: Any, strays: Mapping[int, Any], forms: list[Form]) -> None:
        """`strays` has the sharding for each argument that comes from other devices."""
        self._target, self._program, self._strays = target, program, strays
        self.forms = forms

    def __call__(self, arguments: list[Array]) -> list[Array]:
        self._target.latest = self.forms
        try:
            for position, sharding in self._strays.items():
                (arguments[position],) = self._target.put(self._target.fetch([arguments[position]]), [sharding])
            with jax.enable_x64(True):
                return self._program(*arguments)
        except (RuntimeError, ValueError) as error:
            raise self._target.lost(error, self.forms) from error


current: Target
"""That of the latest run. Tensors that outlive a run go on using it."""


def traced(
    function: Callable[..., Sequence[Array]],
    forms: Sequence[Form],
    given: Sequence[Any],
    wanted: list[Any],
    donated: Collection[int],
) -> Any:
    def trace(version: Callable[..., Sequence[Array]]) -> Any:
        jitted = jax.jit(
            lambda *values: list(version(*values)),
            in_shardings=tuple(given),
            out_shardings=wanted,
            donate_argnums=tuple(donated),
            keep_unused=True,  # So that the text of a program says all about its arguments.
        )
        return jitted.trace(*map(abstract, forms))

    program = trace(function)
    without_merges = merges.avoided(program.jaxpr, given)
    return trace(without_merges) if without_merges else program


def abstract(form: Form) -> Any:
    return jax.ShapeDtypeStruct(form.shape, arrays.numpy_dtype(form.dtype))


def placed(form: Form, sharding: Any) -> Form:
    return tensors.form_of(form.shape, form.dtype, sharding)

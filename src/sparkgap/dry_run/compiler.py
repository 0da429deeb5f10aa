"""The TPU compiler, through JAX's compile-only client. Every private name of JAX that preflight uses is here."""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax.errors import JaxRuntimeError
from jax.experimental import topologies
from jaxlib import xla_client
from jaxlib.mlir import ir

from sparkgap.cluster.spec import Spec
from sparkgap.dry_run.chips import Slice
from sparkgap.engines.exported import PIN, Program, Verdict

_SIZE = r"([0-9.]+[BKMGTP])"


def judge(program: Program, mesh: Mapping[str, int], target: Slice) -> Verdict:
    try:
        text, is_free = _annotated(program, mesh)
        executable = _compile(text, target, target.chips, is_free, is_shardy=program.specs is None)
    except JaxRuntimeError as error:
        if used := re.search(f"memory space hbm. Used {_SIZE}", str(error)):
            temporaries = re.search(f"program +{_SIZE}", str(error))
            return Verdict(_bytes(used[1]), _bytes(temporaries[1]) if temporaries else 0)
        if largest := re.search(r"Allocation \(size=([0-9]+)\) would exceed memory.*space=hbm", str(error)):
            # The compiler stops at one tensor that is larger than the chip, be it an argument or a temporary.
            size = int(largest[1])
            extra = size if size > program.argument_bytes else 0
            return Verdict(max(size, program.argument_bytes + extra), extra)
        raise
    stats, costs = executable.get_compiled_memory_stats(), executable.cost_analysis()
    traffic = stats.argument_size_in_bytes + stats.output_size_in_bytes
    used = traffic - stats.alias_size_in_bytes + stats.temp_size_in_bytes + stats.generated_code_size_in_bytes
    flops = max(0.0, costs.get("flops", 0.0))
    return Verdict(used, stats.temp_size_in_bytes, True, stats.alias_size_in_bytes, flops, traffic)


def limit(target: Slice) -> int:
    """The memory that a program may use. The compiler names it only when it refuses one."""
    kind, count = "tensor<65536x16384xf32>", 64
    arguments = ", ".join(f"%a{index}: {kind}" for index in range(count))
    sums = "".join(f"%s{i} = stablehlo.add %{'s' if i > 1 else 'a'}{i - 1}, %a{i} : {kind}\n" for i in range(1, count))
    text = f"module {{ func.func @main({arguments}) -> {kind} {{\n{sums}return %s{count - 1} : {kind} }} }}"
    try:
        _compile(text, target, 1)
    except JaxRuntimeError as error:
        if found := re.search(f"Used {_SIZE} of {_SIZE} hbm", str(error)):
            return _bytes(found[2])
        raise
    raise RuntimeError(f"The compiler accepts 256 GiB on one chip of {target.name}, so its limit is unknown.")


@functools.cache
def _devices(target: Slice) -> list[Any]:
    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if target.chips == 1 else {}
    if target.chip.cores == 2:
        options["chip_config_name"] = "megacore"  # Both cores as one device, as in training.
    devices = topologies.get_topology_desc(f"{target.chip.name}:{target.shape}", "tpu", **options).devices
    if others := {device.platform for device in devices} - {"tpu"}:
        raise RuntimeError(
            f"JAX describes {target.name} with {min(others)!r} devices, whose compiler cannot speak for a TPU. "
            "Reinstall the TPU compiler, libtpu, with sparkgap's `jax-tpu` extra, or beside torch_xla with `preflight`."
        )
    return devices


def _compile(text: str, target: Slice, chips: int, is_free: Sequence[bool] = (True,), is_shardy: bool = False) -> Any:
    devices = _devices(target)[:chips]
    options = compiler.get_compile_options(1, chips, np.array(devices).reshape(1, chips))
    build = options.executable_build_options
    build.use_spmd_partitioning, build.use_shardy_partitioner = chips > 1 or is_shardy, is_shardy
    build.allow_spmd_sharding_propagation_to_output = list(is_free)
    return devices[0].client.compile(text.encode(), xla_client.DeviceList(tuple(devices)), options)


def _annotated(program: Program, mesh: Mapping[str, int]) -> tuple[str, list[bool]]:
    """Add the layouts and donations, which torch_xla leaves out. Also say for each result if its layout is free."""
    with mlir.make_ir_context():
        module = ir.Module.parse(program.text)
        main: Any = ir.SymbolTable(module.operation)["main"]
        is_free = [index not in program.aliases.values() for index in range(len(main.type.results))]
        if program.specs is None:
            return program.text, is_free
        arguments: list[dict[str, Any]] = [{} for _ in main.type.inputs]
        results: list[dict[str, Any]] = [{} for _ in main.type.results]
        for index, (kind, spec) in enumerate(zip(main.type.inputs, program.specs, strict=True)):
            result = program.aliases.get(index)
            if (spec and len(spec) != kind.rank) or (result is not None and main.type.results[result] != kind):
                raise RuntimeError(f"Argument {index} of the program is {kind}, which is not what was traced.")
            if math.prod(mesh.values()) > 1:
                arguments[index]["mhlo.sharding"] = ir.StringAttr.get(_sharding(spec, mesh))
            if result is not None:
                results[result] = dict(arguments[index])
                arguments[index]["tf.aliasing_output"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), result)
        main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(attributes) for attributes in arguments])
        main.result_attrs = ir.ArrayAttr.get([ir.DictAttr.get(attributes) for attributes in results])
        for operation in main.entry_block.operations:
            if "call_target_name" in operation.attributes and operation.attributes["call_target_name"].value == PIN:
                spec = json.loads(operation.attributes["backend_config"].value)
                operation.attributes["call_target_name"] = ir.StringAttr.get("Sharding")
                operation.attributes["backend_config"] = ir.StringAttr.get("")
                operation.attributes["mhlo.sharding"] = ir.StringAttr.get(_sharding(spec, mesh))
        return str(module), is_free


def _sharding(spec: Spec, mesh: Mapping[str, int]) -> str:
    used = [axis for axes in spec for axis in axes]
    if math.prod(mesh[axis] for axis in used) == 1:
        return "{replicated}"
    rest = [axis for axis in mesh if axis not in used]
    copies = math.prod(mesh[axis] for axis in rest)
    tiles = [math.prod(mesh[axis] for axis in axes) for axes in spec] + [copies] * (copies > 1)
    order = [list(mesh).index(axis) for axis in (*used, *rest)]
    last = [xla_client.OpSharding.Type.REPLICATED] * (copies > 1)
    # XLA ignores a string that it cannot parse, so it writes this one itself.
    return repr(xla_client.HloSharding.iota_tile(tiles, list(mesh.values()), order, last))


def _bytes(text: str) -> int:
    return round(float(text[:-1]) * 1024 ** "BKMGTP".index(text[-1]))

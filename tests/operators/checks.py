"""Compare all cases of one operator and one kind. The device computes many of them as one program."""

import functools
import os
import time
from contextlib import nullcontext

import cases
import compare
import defined
import torch
from calls import Placed
from torch.nn.attention import SDPBackend, sdpa_kernel

_CASES_IN_A_PROGRAM = 30


def check(runtime, name, kind):
    """Returns the counts of calls and of host operators, and the texts of what is wrong or refused."""
    started = time.process_time()
    outcome = {"calls": 0, "wrong": [], "refused": []}
    everything = cases.of(name, kind)
    runtime.new_cpu_operators()
    # Compiling takes more than proportionally longer as a program grows.
    size = 1 if "Transformer" in name or "Attention" in name else _CASES_IN_A_PROGRAM
    for start in range(0, len(everything), size):
        # The CPU's fused attention turns NaN into zero, unlike its plain one.
        with sdpa_kernel(SDPBackend.MATH) if kind == "odd" else nullcontext():
            calls = [call for case in everything[start : start + size] for call in _calls(runtime, case)]
        _download(runtime, [actual for *_, actual in calls])
        for case, form, expected, actual in calls:
            outcome["calls"] += 1
            if verdict := _judge(name, case, form, expected, actual):
                outcome[verdict[0]].append(f"{case} ({form}): {verdict[1]}")
    return {**outcome, "host": sorted(runtime.new_cpu_operators()), "seconds": time.process_time() - started}


def _calls(runtime, case):
    on_cpu, on_device = Placed(case), Placed(case, runtime.device, runtime.upload)
    plain = on_cpu.call("plain")
    for form in case.forms:
        expected = plain if form == "plain" else on_cpu.call(form, plain.returned)
        # Not every sample has a derivative or takes `out`.
        if form == "plain" or not (plain.error or (expected.error and form != "in place")):
            actual = on_device.call(form, plain.returned)
            if expected.error:  # A device may report a bad value only when it is next read.
                _download(runtime, [actual])
            yield case, form, expected, actual


def _download(runtime, results):
    places = [
        (result.values, index)
        for result in results
        for index, value in enumerate(result.values)
        if torch.is_tensor(value) and value.device.type == runtime.device.type
    ]
    try:
        fetched = runtime.download([values[index].resolve_conj().resolve_neg() for values, index in places])
    except Exception as error:
        if len(results) == 1:
            results[0].error = error
        for result in results if len(results) > 1 else ():
            _download(runtime, [result])
    else:
        for (values, index), value in zip(places, fetched, strict=True):
            # The shape and dtype that a lazy tensor claims need not be those of its data.
            claimed = values[index]
            is_true = (claimed.shape, claimed.dtype) == (value.shape, value.dtype)
            values[index] = value if is_true else f"{value.dtype}{list(value.shape)} posing as {claimed.shape}"


def _lacks_kernel(error):
    """oneDNN has some kernels for bfloat16 only on a processor with AVX-512."""
    is_torchs = isinstance(error, NotImplementedError) and "BFloat16" in str(error)
    return is_torchs or "could not create a primitive descriptor" in str(error)


def _judge(name, case, form, expected, actual):
    @functools.cache
    def wide(shaken=0):
        placed = Placed(cases.widened(case, shaken))
        result = placed.call(form, placed.call("plain").returned)
        return None if result.error else _defined(name, case, result)

    given = cases.tensors((case.args, case.kwargs))
    coarsest = torch.bfloat16 if case.autocast or any(each.dtype == torch.bfloat16 for each in given) else None
    if expected.error and actual.error:
        return None
    if actual.error:
        text = f"{type(actual.error).__name__}: {' '.join(str(actual.error).split())[:300]}"
        is_explained = "aten::" in text and f"{os.path.dirname(__file__)}{os.sep}" in text
        return ("refused", text) if is_explained else ("wrong", f"unexplained {text}")
    if expected.error:
        if not (coarsest and _lacks_kernel(expected.error)):
            return "wrong", f"no error, where the CPU says: {str(expected.error).splitlines()[0][:120]}"
        # A device may have a bfloat16 kernel that the CPU lacks.
        if not wide():
            return None
        right = [a.to(b.dtype) if torch.is_tensor(b) else a for a, b in zip(wide(), actual.values, strict=False)]
    else:
        right = _defined(name, case, expected)
    got = _defined(name, case, actual)
    if case.label.endswith(("infinities", "all -inf")) and len(got) == len(right):
        got = list(map(defined.beside_infinities, got, right))
    text = compare.difference(got, right, wide, coarsest, expected.is_random)
    if text and coarsest and case.module is not None:
        # A module rounds between its layers, which can move a value across the kink of a ReLU.
        references = (functools.partial(wide, seed) for seed in range(1, 20))
        text = all(compare.difference(got, right, each, coarsest) for each in references) and text
    return ("wrong", text) if text else None


def _defined(name, case, result):
    if result.gradients != 1 or not torch.is_tensor(result.values[-1]):
        return result.values
    return [*result.values[:-1], defined.gradient(name, case.args[0], result.values[-1])]

"""The calls to compare, made from torch's own databases of operators and modules."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import defined
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int64": torch.int64, "bool": torch.bool}
KINDS = (*DTYPES, "odd", "errors")
"""Beside the dtypes: float32 samples with one thing changed, and the calls that torch lists as mistakes."""
OPERATORS = {op.full_name: op for op in database.op_db if op.supported_dtypes("cpu")}
ENTRIES = {**OPERATORS, **{module.name: module for module in module_db}}
# The CPU's own kernel reads out of bounds on these, ends the process, or fills the memory.
_LEFT_OUT = {
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit"), ("empty", "0-d", "long bfloat16")),
    "lu_unpack": ("empty", "0-d", "long bfloat16"),
    **dict.fromkeys(("nn.functional.pdist", "_segment_reduce.lengths", "_segment_reduce.offsets"), ("empty",)),
    **dict.fromkeys(("linalg.eig", "linalg.eigvals"), ("NaN", "infinities", "all -inf")),
    **dict.fromkeys(
        ("combinations", "grid_sampler_2d", "grid_sampler_3d", "nn.functional.grid_sample"), ("long bfloat16",)
    ),
}
# torch's own Python lets only the CPU and CUDA mix these dtypes, and raises on any other device.
_LEFT_OUT |= {
    f"nn.functional.linear_cross_entropy.{variant}": ("bfloat16 first", "autocast")
    for variant in ("chunked", "chunked_none")
}
# The CPU refuses these strides, or reads memory by them. torch_xla's tensors have none.
_LEFT_OUT |= dict.fromkeys(
    (
        "native_group_norm",
        "view",
        "view_as",
        "view_as_complex",
        "resize_",
        *(f"as_strided{end}" for end in ("", "_copy", "_scatter")),
    ),
    ("with gaps", "by columns"),
)
# Which parts of a Fourier transform a NaN reaches depends on the algorithm.
_LEFT_OUT |= {name: ("NaN", "infinities", "all -inf") for name in OPERATORS if "fft" in name or name == "stft"}
_FORWARD_ONLY = {
    **dict.fromkeys(("svd", "linalg.svd"), ("whole numbers",)),  # Equal singular values have no derivative.
    **dict.fromkeys(("cumprod", "masked.cumprod"), ("long bfloat16",)),  # torch's graph has a branch for each element.
}

# The sweep sees that a call is random by the generator's state, which this wrapper would hide.
database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)


@dataclass
class Case:
    label: str
    function: Callable
    args: tuple
    kwargs: dict
    forms: tuple = ("plain",)
    """Of "plain", "gradients", "in place" and "out"."""
    in_place: Callable | None = None
    module: torch.nn.Module | None = None
    """If given, a copy of it on the device is the function's first argument."""
    autocast: bool = False
    relaid: Callable | None = None
    """If given, it lays out each tensor of two dimensions or more anew, on the device."""

    def __str__(self):
        def brief(value):
            is_tensor = isinstance(value, torch.Tensor)
            return f"{str(value.dtype)[6:]}{list(value.shape)}" if is_tensor else value

        text = f"{self.label} {self.module or ''}{tree_map(brief, self.args)} {tree_map(brief, self.kwargs) or ''}"
        return " ".join(text.replace("'", "").split())[:240]


def of(name, kind):
    entry = ENTRIES[name]
    make = _of_operator if isinstance(entry, database.OpInfo) else _of_module
    torch.manual_seed(0)
    if kind == "errors":
        return list(_mistakes(entry))
    if kind != "odd":
        return list(make(entry, DTYPES[kind]))
    usual = [case for case in make(entry, torch.float32) if _is_dense(case.args[0]) and case.args[0].numel() > 1]
    chosen = usual[len(usual) // 2 :][:1] + usual[:1] * (len(usual) > 1)
    odd = [changed for case in chosen for changed in _oddities(case)]
    odd = [
        replace(case, forms=("plain",)) if case.label.endswith(_FORWARD_ONLY.get(name, ())) else case for case in odd
    ]
    return [case for case in odd if not case.label.endswith(_LEFT_OUT.get(name, ()))]


def _of_operator(op, dtype):
    if not op.supports_dtype(dtype, "cpu"):
        # The CPU refuses these, so the device must not make something up.
        usual = _of_operator(op, torch.float32) if op.supports_dtype(torch.float32, "cpu") else ()
        usual = (case for case in usual if _is_dense(case.args[0]) and case.args[0].numel() > 1)
        yield from (_converted(case, str(dtype), dtype) for case in itertools.islice(usual, 2))
        return
    differentiable = dtype.is_floating_point and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    forms = ("plain", *["gradients"] * differentiable, *["in place"] * bool(op.inplace_variant))
    if op.name in ("resize_", "resize_as_"):  # Their plain form works in place too.
        forms = tuple(form for form in forms if form != "in place")
    if op.name == "mvlgamma" and not dtype.is_floating_point:  # The CPU's ends the process in place.
        forms = ("plain",)
    forms += ("out",) * op.supports_out
    for index, sample in enumerate(op.sample_inputs("cpu", dtype, requires_grad=differentiable)):
        function = defined.part(op.full_name, op.op)
        yield Case(f"#{index}", function, (sample.input, *sample.args), sample.kwargs, forms, op.inplace_variant)


def _of_module(info, dtype):
    if not dtype.is_floating_point:
        usual = (case for case in _of_module(info, torch.float32) if _is_dense(case.args[0]))
        yield from (
            _with_first(case, str(dtype), case.args[0].detach().to(dtype)) for case in itertools.islice(usual, 2)
        )
        return
    for training in (True, False) if info.train_and_eval_differ else (True,):
        samples = info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=training)
        for index, sample in enumerate(samples):
            made, called = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            if info.is_lazy:
                module(*called.args, **called.kwargs)
            label, args = f"#{index}{'' if training else ' eval'}", called.args or (None,)
            yield Case(
                label, partial(_call, len(called.args)), args, called.kwargs, ("plain", "gradients"), None, module
            )


def _call(count, module, *args, **kwargs):
    return module(*args[:count], **kwargs), list(module.buffers())


def _mistakes(entry):
    if getattr(entry, "error_inputs_func", None):
        for index, mistake in enumerate(entry.error_inputs("cpu")):
            sample = mistake.sample_input
            yield Case(f"mistake #{index}", entry.op, (sample.input, *sample.args), sample.kwargs)


def _oddities(case):
    x = case.args[0].detach()
    if not x.is_floating_point():
        return
    case = replace(case, forms=tuple(form for form in case.forms if form != "out"))
    forward = replace(case, forms=("plain",))
    like_first = partial(_mapped, only=lambda each: each.shape == x.shape)
    yield _mapped(case, "whole numbers", torch.round, only=torch.is_floating_point)
    if x.dim() > 1:
        yield replace(case, label=f"{case.label} with gaps", relaid=lambda each: torch.stack([each] * 2, -1)[..., 1])
        yield replace(case, label=f"{case.label} by columns", relaid=lambda each: each.mT.contiguous().mT)
    yield _with_first(forward, "NaN", _planted(x, torch.nan))
    yield _with_first(forward, "infinities", _planted(_planted(x, torch.inf).flip(-1), -torch.inf, 0))
    yield _with_first(forward, "all -inf", torch.full_like(x, -torch.inf))
    # What a negative float becomes in uint8 is undefined.
    positive = _mapped(forward, "positive", torch.abs, only=torch.is_floating_point)
    yield _with_first(positive, "uint8 first", x.abs().to(torch.uint8))
    yield _converted(positive, "uint8", torch.uint8)
    yield _with_first(forward, "bfloat16 first", x.bfloat16())
    yield replace(_with_first(forward, "autocast", x.bfloat16()), autocast=True)
    yield replace(_with_first(forward, "float32 in autocast", x), autocast=True)
    for dim in (0, -1):
        yield from _lengthened(case, x, dim)
    yield _converted(forward, "int32", torch.int32)
    yield _mapped(case, "complex", lambda each: torch.complex(each, each.cos()), only=lambda t: t.dtype == x.dtype)
    yield like_first(case, "empty", lambda each: each[:0])
    yield like_first(case, "0-d", lambda each: each.flatten()[0])


def _lengthened(case, x, dim):
    """A sum of 600 like terms shows whether it is kept in bfloat16."""
    times = [1] * x.dim()
    times[dim] = -(-600 // x.shape[dim])
    # A recurrent layer would be unrolled 600 times, which takes minutes to compile.
    if x.numel() * times[dim] <= 40_000 and not isinstance(case.module, torch.nn.RNNBase):
        case = _mapped(case, "", lambda each: each.repeat(times), only=lambda each: each.shape == x.shape)
        case = _mapped(case, "positive", torch.abs, only=lambda each: each.is_floating_point() and each.numel() >= 600)
        case = replace(case, module=case.module and copy.deepcopy(case.module).bfloat16())
        yield _mapped(case, "long bfloat16", torch.Tensor.bfloat16, only=torch.is_floating_point)


def _planted(x, value, position=1):
    x = x.contiguous().clone()
    x.view(-1)[position] = value
    return x


def _with_first(case, label, first):
    return replace(case, label=f"{case.label} {label}", args=(first, *case.args[1:]))


def _converted(case, label, dtype):
    case = replace(case, forms=("plain",))
    return _mapped(case, label, lambda each: each.to(dtype), only=torch.is_floating_point)


def _mapped(case, label, change, only):
    def apply(each):
        if not (_is_dense(each) and only(each)):
            return each
        result = change(each.detach())
        return result.requires_grad_(each.requires_grad and (result.is_floating_point() or result.is_complex()))

    args, kwargs = tree_map_only(torch.Tensor, apply, (case.args, case.kwargs))
    return replace(case, label=f"{case.label} {label}", args=args, kwargs=kwargs)


def _is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def widened(case, shaken=0):
    """The same call in float64. `shaken` seeds a change of a module's weights by about one rounding to bfloat16."""
    module = case.module and copy.deepcopy(case.module).double()
    generator = torch.Generator().manual_seed(shaken)
    for weight in module.parameters() if shaken else ():
        weight.data *= 1 + torch.randn(weight.shape, generator=generator) / 2**8
    wide = _mapped(replace(case, module=module), "wide", torch.Tensor.double, only=torch.is_floating_point)
    wide = _mapped(wide, "", torch.Tensor.cdouble, only=torch.is_complex)
    widen = lambda each: torch.float64 if isinstance(each, torch.dtype) and each.is_floating_point else each  # noqa: E731
    return replace(wide, args=tree_map(widen, wide.args), kwargs=tree_map(widen, wide.kwargs))

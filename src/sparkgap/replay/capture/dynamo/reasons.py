"""Why Dynamo stops, in the user's terms."""

import re

from sparkgap.replay.capture.effects import LATER_REMEDY
from sparkgap.report.record import Unreplayable

HOOKS_OF = "the hooks of "
SHAPE_FROM_DATA = ("makes a tensor whose shape depends on data", "Use a mask of fixed shape.")
_READ_REMEDY = "Keep the value as a tensor; self.log takes tensors."
LASTING_CHANGE = "Unsafe side effect"
_KNOWN = (
    (
        rf"{LASTING_CHANGE}|Non-nullified side effect|Mutating a variable not in the current scope",
        "changes a Python object within a checkpointed region or an autograd.Function",
        "Make the change outside it.",
    ),
    (r"a result that comes later|\bLater\b", "computes with the result of a metric", LATER_REMEDY),
    (r"an object that holds tensors", "hands tensors to a later call within an object", "Pass them in a dictionary."),
    (
        r"Tensor\.item\(\)|_local_scalar_dense|`bool` with argument types \['Tensor'\]",
        "reads a tensor with .item(), float() or the like",
        _READ_REMEDY,
    ),
    (r"tolist|\.numpy\(\)", "copies a tensor to the host", _READ_REMEDY),
    (
        r"Data-dependent (branch|assert|jump)|generic_jump",
        "branches on the value of a tensor",
        "Use torch.where, or a mask.",
    ),
    (r"[Dd]ynamic shape operator", *SHAPE_FROM_DATA),
    (
        r"builtin operator `print`",
        "calls print()",
        "Print detached tensors, or from a hook such as on_train_batch_end.",
    ),
    (r"a look at a text that changes", "uses a text that it has made of a tensor or a changing number", ""),
    (r"a text of an object that may change", "makes a text of a whole object", "Format its numbers, or use a hook."),
    (r"a second derivative of its own", "calls an autograd.Function that calls another, or sets the grad mode", ""),
    (r"an error that the step may catch", "factorises a matrix within `try`", "Give that block a function of its own."),
    (r"_swap_tensor_impl", "moves a module to another device", "Move it once, in a hook such as on_fit_start."),
    (r"a logarithm that changes", "needs the value of a logarithm that changes", "Compute it in on_train_batch_start."),
    (r"a key that Dynamo cannot compare", "looks for a key that is no plain string or number", "Use such keys."),
    (r"Observed exception", "raises an exception when it is read ahead of being run", ""),
    (
        r"Random\.\w+|RandomState",
        "draws from the generator of `random` or NumPy",
        "Draw with torch, or draw in on_train_batch_start and keep the number in an attribute.",
    ),
    (
        r"\(Generator\)|torch\.Generator|Generator\.__new__",
        "draws from a generator of its own",
        "Leave it out, and call seed_everything once.",
    ),
    (
        r"pack_padded_sequence|pad_packed_sequence",
        "packs sequences, whose lengths are data",
        "Pass the padded batch, and mask the result.",
    ),
    (r"numpy|NumPy", "computes with NumPy", "Use torch, or compute it in a hook such as on_train_batch_start."),
    (r"Tensor\.backward|autograd\.(grad|backward)", "runs a backward pass of its own", ""),
    (r"intermediate hooks|register_hook|[Bb]ackward hooks|retain_grad", "asks to see a gradient", ""),
    (r"requires_grad", "changes requires_grad", ""),
    (r"[Dd]ata[- ]dependent", "needs the value of a tensor", ""),
)


def of(message: str, location: str | None = None) -> Unreplayable:
    """`message` is Dynamo's."""
    text = message.split("from user code")[0]
    for sign, reason, remedy in _KNOWN:
        if re.search(sign, text):
            return Unreplayable(reason, location, remedy)
    if callee := re.search(r"(?:the builtin|the function|trace method) `([\w.]*\w)", text):
        return Unreplayable(f"calls {callee[1]}, which cannot be compiled", location)
    if manager := re.search(r"enter an? `(\w+)` context manager", text):
        return Unreplayable(f"has a `with` block on a {manager[1]}, which cannot be compiled", location)
    return Unreplayable("runs Python that cannot be compiled", location)


def restless(name: str, location: str | None = None) -> Unreplayable:
    remedy = "Keep it in a tensor of fixed shape, or use it in a hook outside the step."
    return Unreplayable(f"depends on {name}, which keeps changing", location, remedy)


def failed_check(failure: str) -> str:
    """The condition of a guard that has failed, as the user would write it."""
    return as_written(re.sub(r"^\d+/\d+(_\d+)?: ", "", failure).split("  # ")[0].partition("\n")[0])


def guarded_name(failure: str) -> str:
    """The value that a failed guard checks."""
    check = failed_check(failure)
    found = re.search(rf"(?:not |tensor '|\w+\()?((?:{HOOKS_OF})?[A-Za-z_][\w.]*(?:\[[^\]]*\][\w.]*)*)", check)
    return found[1] if found and not found[1].startswith("___") else "a Python value"


def as_written(source: str) -> str:
    """Write one of Dynamo's access paths as the user would."""
    source = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", source)
    source = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source)
    return re.sub(r"\b__import_\w+\.", "", source)

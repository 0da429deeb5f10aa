"""Errors that a step may catch. Dynamo reads no `except` for an error that only the data can cause."""

import sys
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

from torch._dynamo.exc import Unsupported
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable

from sparkgap.replay.capture.dynamo import rules

_FAILS_ON_SOME_MATRICES = {
    *("cholesky", "cholesky_inverse", "ldl_factor", "lu", "lu_factor", "_lu_with_info"),
    *("inv", "inverse", "pinv", "pinverse", "tensorinv", "lstsq", "solve", "tensorsolve"),
    *("eig", "eigh", "eigvals", "eigvalsh", "lobpcg"),
    *("cond", "matrix_rank", "pca_lowrank", "svd", "svd_lowrank", "svdvals"),
}


def may_catch(tx: Any) -> bool:
    """Whether the step might handle an error here, as it does an overflow of `math.exp`. That would come too late."""
    if sys.version_info >= (3, 11):
        names = [instruction.opname for instruction in tx.instructions]
        has_handler = any(pair[0] == "PUSH_EXC_INFO" and pair[1] != "WITH_EXCEPT_START" for pair in pairwise(names))
        is_in_block = tx.current_instruction.exn_tab_entry is not None
    else:
        has_handler = any(block.inst.opname == "SETUP_FINALLY" for block in tx.block_stack)
        is_in_block = bool(tx.block_stack)
    is_covered = is_in_block and (has_handler or "suppress" in tx.f_code.co_names)
    return is_covered or (getattr(tx, "parent", None) is not None and may_catch(tx.parent))


def stopping_at_factorisations() -> AbstractContextManager[None]:
    """For a step that tries again with more jitter, say, when a matrix is not positive definite."""
    return rules.for_calls(_stop)


def _stop(call: rules.Call) -> None:
    if _torchs_name(call).removeprefix("linalg_") in _FAILS_ON_SOME_MATRICES and may_catch(call.tx):
        raise Unsupported("an error that the step may catch")


def _torchs_name(call: rules.Call) -> str:
    """Empty unless the callee is a function of torch or a method of a tensor."""
    fields = vars(call.callee.realize())
    if isinstance(call.callee.realize(), TorchInGraphFunctionVariable):
        return getattr(call.function, "__name__", "")
    return str(fields.get("name", "")) if isinstance(fields.get("obj"), TensorVariable) else ""

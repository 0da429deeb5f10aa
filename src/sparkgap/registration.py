"""Make Lightning's own spelling of accelerators and strategies choose sparkgap."""

from importlib import import_module

_meaning_of_auto = "auto"
_is_registered = False
script_runner: list[str] = []
"""The interpreter's arguments before the script, for further processes of a job that `sparkgap run` has started."""


def register() -> None:
    """From now on, `accelerator="xla"`, `"tpu"`, `"hpu"` and `"torch_tpu"` name sparkgap's classes.

    `accelerator="auto"` picks a chip that is present. This holds for Trainer and Fabric in each of Lightning's
    packages, whether it has been imported yet or not. Calling it again changes nothing.
    """
    global _is_registered
    if _is_registered:
        return
    _is_registered = True
    from wrapt import register_post_import_hook as when_imported

    when_imported(lambda _: _install("sparkgap.plugins"), "lightning")
    when_imported(lambda _: _install("sparkgap.standalone.plugins"), "pytorch_lightning")
    when_imported(lambda _: import_module("pytorch_lightning"), "lightning_fabric")


def define_auto(accelerator: str) -> None:
    """Make `accelerator="auto"` stand for another name."""
    global _meaning_of_auto
    _meaning_of_auto = accelerator


def _install(package: str) -> None:
    import_module(f"{package}.install").install(lambda: _meaning_of_auto)

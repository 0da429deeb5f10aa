"""See the arguments of each Trainer and Fabric. No public hook comes before Lightning refuses or drops them."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest import mock

from wrapt import register_post_import_hook

from ..namespace import IMPORTS

Flags = dict[str, Any]
"""The arguments that choose the hardware, by name."""

_FROM_ENVIRONMENT = {"accelerator": "auto", "strategy": "auto", "devices": "auto", "num_nodes": 1, "precision": None}
"""What `fabric run` may set."""


def watch() -> None:
    """Let sparkgap's objects see the flags that they come with, in each of Lightning's packages. Others are left be."""
    for package in IMPORTS:
        register_post_import_hook(functools.partial(_wrap, package), _place(package)[0])


def translate(package: str, change: Callable[[Flags], None]) -> None:
    """Pass the flags of every Trainer or Fabric of a package through `change` first."""
    module, name = _place(package)
    _wrap(package, import_module(module))
    getattr(import_module(module), name)._sparkgap_changes.append(change)


def _place(package: str) -> tuple[str, str]:
    if package.endswith("fabric"):
        return f"{package}.connector", "_Connector"
    return f"{package}.trainer.connectors.accelerator_connector", "_AcceleratorConnector"


def _wrap(package: str, module: ModuleType) -> None:
    connector = getattr(module, _place(package)[1])
    if hasattr(connector, "_sparkgap_changes"):  # It is kept there, since this module may be loaded twice.
        return
    connector._sparkgap_changes, is_fabric = [], package.endswith("fabric")
    stock_init, stock_precision = connector.__init__, connector._check_and_init_precision

    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(stock_init).bind(self, *args, **kwargs)
        bound.apply_defaults()
        flags = bound.arguments
        given = [name for name in _FROM_ENVIRONMENT if is_fabric and f"LT_{name.upper()}" in os.environ]
        flags.update({name: self._argument_from_env(name, flags[name], _FROM_ENVIRONMENT[name]) for name in given})
        if is_fabric:
            flags["num_nodes"] = int(flags["num_nodes"])
        _check_packages(flags, package)
        for change in connector._sparkgap_changes:
            change(flags)
        for name in ("strategy", "accelerator"):
            getattr(flags[name], "_adapt_flags", id)(flags)
        with mock.patch.object(self, "_argument_from_env", lambda _, value, default: value, create=True):
            stock_init(**flags)
        if hasattr(self.accelerator, "_adapt_flags"):  # Libraries pass this flag to `torch.device`.
            self._accelerator_flag = self.accelerator.backend.device_at().type
            if not is_fabric:
                _accept_compiled_modules(package)

    @functools.wraps(stock_precision)
    def precision(self: Any) -> Any:
        if not hasattr(self.strategy, "_precision_for"):
            return stock_precision(self)
        if is_fabric:
            return self.strategy._precision_for(self._precision_input, self._precision_instance)
        return self.strategy._precision_for(self._precision_flag, self._precision_plugin_flag)

    connector.__init__, connector._check_and_init_precision = init, precision
    if not is_fabric:
        register_post_import_hook(_wrap_profiler, f"{package}.trainer.setup")


def _wrap_profiler(setup: Any) -> None:
    stock = setup._init_profiler

    @functools.wraps(stock)
    def init_profiler(trainer: Any, profiler: Any) -> None:
        stock(trainer, getattr(trainer.strategy, "_profiler_for", lambda flag, _: flag)(profiler, trainer))

    setup._init_profiler = init_profiler


@functools.cache
def _accept_compiled_modules(package: str) -> None:
    """Not at the connector's import, which comes amid that of the Trainer."""
    trainer: Any = import_module(f"{package}.trainer.trainer")
    stock = trainer._verify_strategy_supports_compile

    @functools.wraps(stock)
    def verify(model: Any, strategy: Any) -> None:
        if not hasattr(strategy, "_precision_for"):
            stock(model, strategy)

    trainer._verify_strategy_supports_compile = verify


def _check_packages(flags: Flags, package: str) -> None:
    """Lightning would call an object for another of its packages invalid, and not say why."""
    if isinstance(flags["plugins"], Iterable):
        flags["plugins"] = list(flags["plugins"])
    plugins = flags["plugins"] if isinstance(flags["plugins"], list) else [flags["plugins"]]
    for position, given in enumerate([flags["strategy"], flags["accelerator"], *plugins]):
        if IMPORTS[package] not in (homes := getattr(given, "exported_by", IMPORTS.values())):
            name = next(cls.__name__ for cls in type(given).__mro__ if cls.__module__.startswith("sparkgap."))
            raise (ValueError if position < 2 else TypeError)(
                f"{next(iter(homes))}.{name} is not for {package}, which needs: from {IMPORTS[package]} import {name}"
            )

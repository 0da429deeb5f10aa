import os
from importlib import import_module


def autoload():
    if os.environ.get("PT_HPU_LAZY_MODE", "0") == "0":
        import_module("habana_frameworks.torch")

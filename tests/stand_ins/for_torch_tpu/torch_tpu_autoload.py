from importlib import import_module


def load():
    import_module("torch_tpu")

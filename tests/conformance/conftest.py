"""One suite for every backend. A device cannot be unloaded, so `--device` picks one for the whole process."""

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "eager: applies to Gaudi and TorchTPU")
    config.addinivalue_line("markers", "stand_in(*devices): reads what a stand-in has recorded")


def pytest_collection_modifyitems(config, items):
    device = config.getoption("device")

    def applies(item):
        if item.get_closest_marker("eager") and device in ("xla", "tpu"):
            return False
        marker = item.get_closest_marker("stand_in")
        return not marker or (device in marker.args and not config.getoption("hardware"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    for item in items:
        if device == "xla" and "backend" in item.fixturenames:
            item.add_marker("xla")


@pytest.fixture
def backend(request):
    from vendors import BACKENDS  # Not before the options have put a stand-in on the path.

    return BACKENDS[request.config.getoption("device")]

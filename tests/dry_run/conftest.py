"""Imports are late here, since nothing may load torch before the environment is set."""

import os
from pathlib import Path

import pytest


def _use_stand_in(patch):
    folder = str(Path(__file__).parent / "for_libtpu")
    patch.syspath_prepend(folder)
    patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)


@pytest.fixture(scope="module", autouse=True)
def _compiler(request):
    from sparkgap.dry_run import worker

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("tpu_compiler"):
            patch.setattr(worker, "_DROPPED", (*worker._DROPPED, "XLA_FLAGS"))  # It keeps its defaults.
        else:
            _use_stand_in(patch)
        yield


@pytest.fixture
def stand_in(monkeypatch, session):
    """Starts the session's compiler anew on the stand-in, even where libtpu is installed, with these variables."""

    def restart(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        session._compiler.stop()

    _use_stand_in(monkeypatch)
    yield restart
    session._compiler.stop()


@pytest.fixture(scope="module")
def session(_compiler):
    from sparkgap.dry_run.session import Session

    with Session() as shared:
        yield shared


@pytest.fixture
def judge(session):
    from harness import loader

    from sparkgap.dry_run.session import Question

    def judge(module, *question, batch=None, **options):
        session.load(module, batch or next(iter(loader())))
        return session.judge(Question(*question, **options))

    return judge

"""Only a checkpoint is ever replaced or removed, and only a dead writer's leftovers are."""

import errno
import multiprocessing
import os
import shutil
import signal
import socket
import zipfile
from pathlib import Path

import fsspec
import pytest
import torch

from sparkgap import XLACheckpointIO
from sparkgap.cluster.hosts import Hosts
from sparkgap.state import sharded_checkpoint, storage

IO = XLACheckpointIO()
FIXTURES = Path(__file__).parents[1] / "fixtures"


def one_file(path, value=1, **more):
    IO.save_checkpoint({"value": torch.full((2,), value), **more}, path)


def sharded(path, value=1, **more):
    sharded_checkpoint.save({"value": torch.full((2,), value), **more}, path, None, Hosts())


def value_at(path):
    return IO.load_checkpoint(path)["value"][0].item()


def everything(folder="."):
    fs, path = fsspec.core.url_to_fs(folder)
    return {name: fs.cat_file(name) for name in fs.find(path) if fs.isfile(name)}


def put(url):
    fs, path = fsspec.core.url_to_fs(url)
    fs.makedirs(os.path.dirname(path), exist_ok=True)
    fs.pipe_file(path, b"mine")


def archive(url):
    with fsspec.open(url, "wb") as file, zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr("notes.txt", "mine")


either = pytest.mark.parametrize("save", [one_file, sharded])


@pytest.fixture(params=["local", "local without a swap", "url"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "local without a swap":
        monkeypatch.setattr(storage, "_exchange", lambda *_: False)
    return f"memory://{tmp_path}" if request.param == "url" else "."


NOT_CHECKPOINTS = {
    "a folder of checkpoints": lambda path: (one_file(f"{path}/best.ckpt"), put(f"{path}/notes.txt")),
    "a checkpoint with a file of the user's": lambda path: (sharded(path), put(f"{path}/notes.txt")),
    "a checkpoint with a folder of the user's": lambda path: (sharded(path), put(f"{path}/__9_0.distcp/a")),
    "a namesake of our outline": lambda path: one_file(f"{path}/meta.pt"),
    "a text file": put,
    "another archive": archive,
}


@pytest.mark.parametrize("name", NOT_CHECKPOINTS)
def test_anything_else_is_neither_replaced_nor_removed(name, folder):
    NOT_CHECKPOINTS[name](path := f"{folder}/a.ckpt")
    before = everything(folder)
    for save in (one_file, sharded):
        with pytest.raises(OSError, match=r"a\.ckpt' is a .*only a checkpoint is ever replaced.*another name"):
            save(path)
    with pytest.warns(UserWarning, match=r"a\.ckpt' was not removed"):
        IO.remove_checkpoint(path)
    assert everything(folder) == before


@pytest.mark.parametrize("name", ["a.ckpt", "a[1]*.ckpt"])
def test_either_form_replaces_either_and_is_removed(folder, name):
    one_file(f"{folder}/a1.ckpt")
    before, path = everything(folder), f"{folder}/{name}"
    for value, save in enumerate((sharded, sharded, one_file, one_file, sharded)):
        save(path, value)
        assert value_at(path) == value
    IO.remove_checkpoint(path)
    assert everything(folder) == before and len(os.listdir()) <= 1


@either
def test_what_holds_no_work_is_replaced(save):
    whole = (FIXTURES / "version_1.ckpt").read_bytes()
    for size in (0, 2, 35, 1000):
        Path(f"{size}.ckpt").write_bytes(whole[:size])
    torch.save({}, "old format.ckpt", _use_new_zipfile_serialization=False)
    shutil.copytree(FIXTURES / "sharded-1.ckpt", "cut.ckpt", ignore=lambda *_: ["meta.pt"])
    for name in os.listdir():
        save(name)
        assert value_at(name) == 1


def test_an_empty_folder_takes_shards_but_no_file():
    os.mkdir("empty")
    with pytest.raises(IsADirectoryError, match="'empty' is a directory"):
        one_file("empty")
    sharded("empty/")
    assert value_at("empty") == 1


@either
def test_a_pipe_and_the_working_directory_stay(save):
    with pytest.raises(OSError, match="is the working directory"):
        save(".")
    os.mkfifo("pipe")
    with pytest.raises(FileExistsError, match="'pipe' is a file"):
        save("pipe")


@either
def test_a_link_stands_for_its_target_but_is_removed_alone(save):
    put("mine/notes.txt")
    os.symlink("mine", "wrong")
    with pytest.raises(OSError, match=r"'wrong' is a directory that holds 'notes\.txt'"):
        save("wrong")
    os.symlink("real", "link")
    for value in (1, 2):
        save("link", value)
    assert os.path.islink("link")
    IO.remove_checkpoint("link")
    assert value_at("real") == 2 and sorted(os.listdir()) == ["mine", "real", "wrong"]


class Meanwhile:
    """Calls a function in the middle of a save."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        self.function()
        return set, ()


@either
def test_a_file_that_arrives_during_the_save_stays(save):
    sharded("a.ckpt")
    with pytest.raises(OSError, match=r"holds 'notes\.txt'"):
        save("a.ckpt", 2, other=Meanwhile(lambda: put("a.ckpt/notes.txt")))
    assert value_at("a.ckpt") == 1 and os.listdir() == ["a.ckpt"]


def age(seconds=7200):
    for path in Path().rglob("*"):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


@either
def test_the_users_files_under_our_hidden_names_stay(save, monkeypatch):
    for name in (".a.ckpt.partial/notes.txt", ".a.ckpt.replaced/notes.txt", ".a.ckpt.0123abcd.partial"):
        put(name)
    before = everything()
    age()
    for _ in range(2):
        save("a.ckpt")
    monkeypatch.setattr(storage, "_exchange", lambda *_: False)
    with pytest.raises(OSError, match=r"\.a\.ckpt\.replaced' is a directory that holds"):
        sharded("a.ckpt", 2) if save is one_file else one_file("a.ckpt", 2)
    assert value_at("a.ckpt") == 1 and before.items() <= everything().items()


def test_the_replaced_checkpoint_stays_while_it_is_the_only_one():
    for name in ("only", "spare"):
        sharded(f".{name}.replaced")
    shutil.copytree(".only.replaced", "spare")
    one_file("other")
    assert sorted(os.listdir()) == [".only.replaced", "other", "spare"] and value_at("only") == 1
    IO.remove_checkpoint("only")
    assert sorted(os.listdir()) == ["other", "spare"]


def test_a_copy_that_is_stopped_anywhere_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    path, fs = f"memory://{tmp_path}/a.ckpt", type(fsspec.filesystem("memory"))
    copy, left = fs.cp_file, 0

    def counted(*arguments, **options):
        nonlocal left
        if (left := left - 1) == 0:
            raise KeyboardInterrupt
        copy(*arguments, **options)

    monkeypatch.setattr(fs, "cp_file", counted)
    for stop in range(1, 10):
        sharded(path, 1)
        left = stop
        with pytest.raises(KeyboardInterrupt):
            sharded(path, 2)
        one_file(f"{path}.other")
        assert value_at(path) == 1


def test_a_full_disk_is_the_same_error_for_shards():
    import resource

    sharded("a.ckpt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError, match=r"'a\.ckpt' could not be written.*is unchanged") as error:
            sharded("a.ckpt", 2, large=torch.zeros(2**23))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG and value_at("a.ckpt") == 1 and os.listdir() == ["a.ckpt"]


@pytest.fixture
def stopped_writer():
    """Starts a process that stops in the middle of a save."""
    sharded("warm")  # So that no child has to import anything.
    IO.remove_checkpoint("warm")
    children = []

    def start(save, name, host=None):
        def run():
            if host:
                socket.gethostname = lambda: host
            save(name, other=Meanwhile(lambda: signal.raise_signal(signal.SIGSTOP)))

        children.append(child := multiprocessing.get_context("fork").Process(target=run))
        child.start()
        assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
        return child

    yield start
    for child in children:
        kill(child)


def kill(child):
    child.kill()
    child.join()


@either
def test_dead_writers_leftovers_go_under_any_name(save, stopped_writer):
    for name, killed in {"a": one_file, "b": sharded, "c.ckpt": one_file}.items():
        kill(stopped_writer(killed, name))
        assert list(Path().glob(f".{name}.*.partial"))
    save("good")
    assert os.listdir() == ["good"]


@either
@pytest.mark.parametrize("host", [None, "another"])
def test_a_live_writer_is_not_disturbed_however_slow(save, host, stopped_writer):
    child = stopped_writer(save, "a", host)
    age()
    save("a", 2)
    os.kill(child.pid, signal.SIGCONT)
    child.join()
    assert (child.exitcode, value_at("a"), os.listdir()) == (0, 1, ["a"])


@either
def test_another_hosts_leftovers_go_after_an_hour_of_silence(save, stopped_writer):
    kill(stopped_writer(save, "a", "another"))
    save("good")
    assert len(os.listdir()) == 2  # Where locks do not span hosts, a live writer looks the same.
    age()
    save("good")
    assert os.listdir() == ["good"]

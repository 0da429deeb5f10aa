"""Texts that show a tensor or a number that changes, and the calls that show them."""

import contextlib
import dataclasses
import io
import logging
import warnings

import pytest
import torch
from harness import Counts, InPieces, Net, fit, loader, marked_line, matches_cpu

pytestmark = pytest.mark.xla
LOGGER = logging.getLogger(__name__)


@dataclasses.dataclass
class Shown:
    loss: torch.Tensor

    def __format__(self, spec):
        return format(self.loss.item(), spec)


class Telling(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def train_dataloader(self):
        return loader(6)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        self.seen.append(self.tell(loss, batch[1], batch_idx))
        return loss


def telling(function):
    return type("Model", (Telling,), {"tell": function})


def formatted(self, loss, labels, index):
    self.text = f"{loss:.2f} after {self.count}"
    self.count += 1
    joined = "at " + f"{loss.item():.1f}" + f"{index * 0.1:.1f}"
    return [self.text, joined, "{} {last:.2f}".format(labels[0].item(), last=loss), f"{Shown(loss):.2f}"]  # noqa: UP032


@pytest.mark.parametrize("callbacks", [list, lambda: [InPieces()]], ids=["whole", "pieces"])
def test_a_text_shows_the_value_at_its_line(callbacks):
    run = matches_cpu(telling(formatted), callbacks=callbacks)
    assert run.steps == ((0, 6) if callbacks() else (6, 0))


@dataclasses.dataclass
class Settings:
    rate: int


def test_a_text_shows_a_container_or_an_object_as_it_is():
    class Noting(Telling):
        def on_train_batch_start(self, batch, batch_idx):
            self.settings = Settings(batch_idx)

        def tell(self, loss, labels, index):
            rates = [index * 0.5]
            text = f"{rates}"
            rates.append(0)
            return [text, str(self.settings)]

    matches_cpu(Noting, max_steps=3)


def after_a_change(self, loss, labels, index):
    self.settings.rate += 1
    return [f"{self.settings}", str(self.settings)]


def before_a_change(self, loss, labels, index):
    rates = [[index * 0.5]]
    text = f"{rates}"
    rates[0].append(0)
    return text


@pytest.mark.parametrize("tell", [after_a_change, before_a_change])
def test_a_text_of_what_the_step_changes_is_a_break(tell):
    class Changing(telling(tell)):
        def on_train_start(self):
            self.settings = Settings(0)

    assert "makes a text of a whole object" in str(matches_cpu(Changing, max_steps=3).report)


USES = {
    "key": lambda self, loss, labels, index: {"0": "found"}.get(f"{labels[0] * 0}"),
    "key of a number": lambda self, loss, labels, index: {"0": "found"}.get(f"{index * 0.1:.0f}"),
    "among": lambda self, loss, labels, index: f"{labels[0] * 0}" in ["0"],
    "equal": lambda self, loss, labels, index: f"{index * 0.1:.0f}" == "0",
    "length": lambda self, loss, labels, index: len(f"{loss:.2f}"),
}


@pytest.mark.parametrize("name", USES)
def test_a_look_at_such_a_text_is_a_break(name):
    assert matches_cpu(telling(USES[name]), max_steps=3).report.replayed_steps <= 1


def shown(self, loss, labels, index):
    print(f"step {index:2d}: {loss:.2f}", labels.sum().item(), sep=", ")
    self.print(f"step {self.global_step}", end="!\n")
    LOGGER.warning(f"step {index}: {loss.item():.2f}")


def test_what_a_whole_step_prints_and_logs_is_the_cpus(capsys, caplog):
    texts = []
    for replay in ("cpu", "require"):
        caplog.clear()
        fit(telling(shown), replay)
        texts.append([capsys.readouterr().out, [each.message for each in caplog.records if each.name == __name__]])
    assert texts[0] == texts[1] and len(texts[0][1]) == 6


def test_what_is_redirected_stays_so(capsys):
    def redirected(self, loss, labels, index):
        with contextlib.redirect_stdout(self.sink):
            print("hidden")

    model = type("Model", (telling(redirected),), {"sink": io.StringIO()})
    fit(model, max_steps=2)
    assert (model.sink.getvalue(), capsys.readouterr().out) == ("hidden\n" * 2, "")


def test_a_printed_tensor_names_its_place_in_the_graph(capsys):
    fit(telling(lambda self, loss, labels, index: print(loss)), max_steps=1)
    assert "grad_fn" in capsys.readouterr().out


def deprecated():
    warnings.warn("old", FutureWarning, stacklevel=2)


def warning(self, loss, labels, index):
    deprecated()  # here
    LOGGER.debug("step %d", index)


@pytest.mark.parametrize(("action", "count"), [("always", 6), ("default", 1)])
def test_a_warning_names_its_line_and_follows_the_filters(action, count):
    class Filtering(telling(warning)):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 0:
                warnings.simplefilter(action)
                warnings.showwarning = lambda *details: self.seen.append(details)

    seen = fit(Filtering, "require").module.seen
    places = [f"{each[2]}:{each[3]}" for each in seen if each and each[1] is FutureWarning and str(each[0]) == "old"]
    assert places == [marked_line(warning)] * len(places)
    assert count <= len(places) <= count + 2 * (action == "default")  # A compile makes Python forget what it has shown.


def test_a_step_that_warns_is_not_waited_for():
    class Looking(Counts):
        def on_train_batch_end(self, *_):
            waits.append(self.now()["downloads"] - self.marks[-1]["downloads"])

    waits, plain = [], telling(lambda *_: None)
    for model in (plain, telling(warning)):
        fit(model, "require", callbacks=lambda: [Looking()], log_every_n_steps=50)
    assert waits[6:] == waits[:6]

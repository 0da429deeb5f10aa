"""The user's threads work on the device while the steps run."""

import copy
import io
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
from harness import (
    Net,
    device_fabric,
    fabric_matches_cpu,
    fit,
    loader,
    marked_line,
    matches_cpu,
)
from torch.nn import functional as F

import sparkgap.fabric

pytestmark = pytest.mark.xla


@pytest.fixture(autouse=True)
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


class Branching(Net):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss if loss > 0 else loss * 2


def picture(module, batch):
    weight = module.net[0].weight.detach().clone()
    return lambda: weight.mul(255).add_(0.5).clamp_(0, 255).T.cpu() / 255


def snapshot(module, batch):
    state, file = {name: value.clone() for name, value in module.state_dict().items()}, io.BytesIO()
    return lambda: (torch.save(state, file), file.seek(0), torch.load(file, map_location="cpu"))[-1]


def shapes_of_live_weights(module, batch):
    return lambda: [list(weight.detach().cpu().shape) for weight in module.parameters()]


def saliency(module, batch):
    def work():
        x = batch[0].clone().requires_grad_()
        module.frozen[0](x).gather(1, batch[1][:, None]).sum().backward()
        return x.grad.cpu()

    return work


def dtype_under_autocast(module, batch):
    return lambda: str(torch.autocast(module.device.type)(module.frozen[0])(batch[0]).dtype)


@pytest.mark.parametrize("base", [Net, Branching])
@pytest.mark.parametrize("job", [picture, snapshot, shapes_of_live_weights, saliency, dtype_under_autocast])
def test_a_pool_works_beside_the_steps(job, base):
    class Delegating(base):
        def on_train_start(self):
            self.pool, self.jobs = ThreadPoolExecutor(2), []
            self.frozen = [copy.deepcopy(self.net).requires_grad_(False)]

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.jobs.append(self.pool.submit(job(self, batch)))

        def on_train_end(self):
            self.pool.shutdown()
            self.seen += [each.result() for each in self.jobs]

    assert matches_cpu(Delegating).steps == ((12, 0) if base is Net else (0, 12))


class Prefetcher:
    def __init__(self, module):
        self.module = module

    def __iter__(self):
        ready = queue.Queue(3)
        threading.Thread(target=self.fill, args=(ready,), daemon=True).start()
        return iter(ready.get, None)

    def fill(self, ready):
        try:
            for x, y in loader(generator=torch.Generator()):
                ready.put([(x.to(self.module.device) - 0.1) / 2, y.to(self.module.device)])
        finally:
            ready.put(None)


@pytest.mark.parametrize(("base", "replay"), [(Net, True), (Branching, True), (Net, False)])
def test_a_thread_prepares_the_batches_on_the_device(base, replay):
    stock = threading.Thread.start
    run = matches_cpu(type("Model", (base,), {"train_dataloader": lambda self: Prefetcher(self)}), replay)
    assert run.trainer.global_step == 12
    assert threading.Thread.start is stock


def test_an_index_is_checked_in_another_thread_too():
    def look_up(rows, labels):
        return rows.index_select(0, labels + 100).cpu()  # here

    class Careless(Net):
        def on_train_batch_start(self, batch, batch_idx):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(look_up, *batch).result()

    with pytest.raises(IndexError, match="out of range") as caught:
        fit(Careless, max_steps=1)
    assert marked_line(look_up) in str(caught.value)


@pytest.mark.parametrize("mark", [sparkgap.fabric.replay, lambda step: step], ids=["whole", "in pieces"])
def test_a_fabric_loop_is_compiled_on_another_thread_too(mark):
    def step(x, y):
        fabric.backward(F.cross_entropy(module(x), y))
        optimizer.step()

    with device_fabric() as fabric:
        module = Net().net
        module, optimizer = fabric.setup(module, torch.optim.SGD(module.parameters(), lr=0.1))
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(mark(step), *zip(*fabric.setup_dataloaders(loader(3)), strict=True)))
        report = fabric.strategy.report()
    assert (report.replayed_steps + report.pieced_steps, report.traced_steps) == (3, 0)


def test_actors_call_a_module_of_fabrics_while_another_learns():
    def train(fabric):
        def step(x, y):
            fabric.backward(F.cross_entropy(learner(x), y))
            optimizer.step()

        L.seed_everything(0, verbose=False)
        actor, learner = fabric.setup(Net().net), Net().net
        learner, optimizer = fabric.setup(learner, torch.optim.SGD(learner.parameters(), lr=0.1))
        act, learn, actions = torch.no_grad()(lambda x: actor(x).cpu()), sparkgap.fabric.replay(step), []
        with ThreadPoolExecutor(2) as pool:
            for x, y in fabric.setup_dataloaders(loader(6)):
                actions.append(pool.submit(act, x))
                learn(x, y)
        return [each.result() for each in actions], [each.detach().cpu() for each in learner.parameters()]

    fabric_matches_cpu(train)

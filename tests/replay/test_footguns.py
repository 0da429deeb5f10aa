"""Code that a careless replay would freeze. Each case must give what `accelerator="cpu"` gives.

A case in REPLAYED must also be replayed at every step. A case in CUT must name the line marked `# here`.
"""

import copy
import functools
import itertools
import random
import time

import lightning as L
import numpy as np
import pytest
import torch
from harness import InPieces, Net, fit, marked_line, matches_cpu
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.xla

REPLAYED, CUT, EITHER = [], [], []


def replayed(case):
    REPLAYED.append(case)
    return case


def cut(reason):
    def add(case):
        CUT.append(pytest.param(case, reason, id=case.__name__))
        return case

    return add


def either(case):
    """Only the result is promised."""
    EITHER.append(case)
    return case


# Python state that the step reads


@replayed
class FloatAttribute(Net):
    weight = 1.0

    def on_train_batch_start(self, batch, batch_idx):
        self.weight = 1 / (batch_idx + 1)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.weight + self.weight * self.net[0].bias.sum()


@replayed
class BatchIndex(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (batch_idx + 1)


@replayed
class BranchOnBatchIndex(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) if batch_idx % 3 else self.net(batch[0]).square().mean()


@replayed
class GlobalStep(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * min(1.0, (self.global_step + 1) / 5)


@replayed
class CurrentEpoch(Net):
    flags = {"max_epochs": 3, "limit_train_batches": 4}

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (3 if self.current_epoch == 1 else 1)


SETTINGS = {"scale": 1.0}


@replayed
class GlobalDictionary(Net):
    def on_train_batch_start(self, batch, batch_idx):
        SETTINGS["scale"] = 1.0 if batch_idx < 5 else -0.5

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * SETTINGS["scale"]


@replayed
class Hyperparameter(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.hparams.smoothing = 0.0 if batch_idx < 6 else 0.3

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=self.hparams.smoothing)


@replayed
class LearningRateReadInStep(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def training_step(self, batch, batch_idx):
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])
        return self.loss(batch)


@replayed
class ModeSwitch(Net):
    def build(self):
        return nn.Sequential(nn.Linear(16, 32, bias=False), nn.BatchNorm1d(32), nn.Linear(32, 4))

    def on_train_batch_start(self, batch, batch_idx):
        self.net[1].train(batch_idx % 4 < 2)


@replayed
class ModuleSwapped(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 5:
            self.net[1] = nn.Sigmoid()


@replayed
class MethodSwapped(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 5:
            self.net[1].forward = torch.sin


@replayed
class ForwardHookAddedAndRemoved(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 4:
            self.handle = self.net[0].register_forward_hook(lambda module, inputs, output: output * 2)
        if batch_idx == 8:
            self.handle.remove()


@either
class GlobalForwardHook(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 4:
            self.handle = nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 2)
        if batch_idx == 8:
            self.handle.remove()


@either
class UnpacksAGrowingDictionary(Net):
    def on_train_batch_start(self, batch, batch_idx):
        vars(self).setdefault("stages", {})[batch_idx // 4] = None

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("scaled", loss * len([*self.stages]))
        return loss


@replayed
class HostTensorAttribute(Net):
    def on_train_start(self):
        self.scale = torch.tensor(1.0)

    def on_train_batch_end(self, *_):
        self.scale.mul_(-0.9)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.scale


@replayed
class DeviceTensorReplaced(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.scale = torch.tensor(float(batch_idx % 3), device=self.device)  # XLA folds 0 and 1 into constants.

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (self.scale - 0.5)


@either
class NumpyAttribute(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.shift = np.full(16, batch_idx, dtype=np.float32)

    def training_step(self, batch, batch_idx):
        return self.loss((batch[0] + torch.from_numpy(self.shift).to(self.device), batch[1]))


@either
class NumpyScalar(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * float(np.cos(batch_idx))


@either
class PythonRandom(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (random.random() - 0.3)

    def on_train_end(self):
        self.seen.append(random.random())


@either
class PythonRandomBranch(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 if random.random() < 0.5 else -1)

    def on_train_end(self):
        self.seen.append(random.random())


@either
class NumpyRandom(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (np.random.beta(2, 2) - 0.3)

    def on_train_end(self):
        self.seen.append(np.random.rand())


@replayed
class HostRandom(Net):
    def training_step(self, batch, batch_idx):
        return self.loss((batch[0] + torch.randn(8, 16).to(self.device), batch[1]))


@either
class Iterator(Net):
    def on_train_start(self):
        self.scales = itertools.cycle([1.0, -0.5, 2.0])

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * next(self.scales)


@either
class Counter(Net):
    def on_train_start(self):
        self.count = itertools.count(1)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) / next(self.count)


@either
class Clock(Net):
    def training_step(self, batch, batch_idx):
        self.stamp = time.perf_counter()
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        self.seen.append(self.stamp > getattr(self, "previous", 0))
        self.previous = self.stamp


@cut("cache Dynamo would bypass")
class CachedFunction(Net):
    def on_train_start(self):
        self.scale = 1.0
        self.first_scale = functools.lru_cache(lambda: self.scale)

    def on_train_batch_end(self, *_):
        self.scale -= 0.2

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.first_scale()  # here


@cut("self.log has stored")
class ReadsLoggedValue(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss / self.trainer.callback_metrics.get("loss", 1)  # here


# Python state that the step writes


@replayed
class PythonCounter(Net):
    count = 0

    def training_step(self, batch, batch_idx):
        self.count += 1
        return self.loss(batch) / self.count

    def on_train_batch_end(self, *_):
        self.seen.append(self.count)


@replayed
class AppendsToList(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.seen.append(loss.detach())
        return loss


@replayed
class KeepsTensor(Net):
    def training_step(self, batch, batch_idx):
        self.last = self.net(batch[0])
        return F.cross_entropy(self.last, batch[1])

    def on_train_batch_end(self, *_):
        self.seen.append(self.last.detach())


@replayed
class CarriesState(Net):
    def on_train_start(self):
        self.carry = torch.zeros(4, device=self.device)

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0]) + self.carry
        self.carry = logits.mean(0).detach()
        return F.cross_entropy(logits, batch[1])


@replayed
class ScalarBuffer(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0.0))
        self.register_buffer("twin", torch.tensor(0.0))

    def training_step(self, batch, batch_idx):
        self.count += 1
        return self.loss(batch) / self.count + self.twin


@replayed
class ScalarBufferCopiedFromTheHost(ScalarBuffer):
    def on_train_batch_start(self, batch, batch_idx):
        self.twin.copy_(torch.tensor(float(batch_idx % 2)))


@replayed
class QueueBuffer(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(16, 4))

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits + self.queue.mean(0), batch[1])
        self.queue[:8] = self.queue[8:].clone()
        self.queue[8:] = logits.detach()
        return loss


@replayed
class TeacherUpdatedInStep(Net):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                slow.lerp_(fast, 0.3)
        return self.loss(batch) + F.mse_loss(self.net(batch[0]), self.teacher(batch[0]))


@either
class DataAssignedInStep(Net):
    def training_step(self, batch, batch_idx):
        self.net[0].weight.data = self.net[0].weight.data * 0.9
        return self.loss(batch)


@either
class DataClampedInStep(Net):
    def training_step(self, batch, batch_idx):
        self.net[0].weight.data.clamp_(-0.1, 0.1)
        return self.loss(batch)


@either
class SetsLearningRateInStep(Net):
    def training_step(self, batch, batch_idx):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * (batch_idx % 2)
        return self.loss(batch)


@either
class StopsInStep(Net):
    def training_step(self, batch, batch_idx):
        if batch_idx == 6:
            self.trainer.should_stop = True
        return self.loss(batch)


@replayed
class ChangesBatchInPlace(Net):
    def training_step(self, batch, batch_idx):
        batch[0].mul_(2)
        return self.loss(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(batch[0])


@replayed
class ReturnsExtras(Net):
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits, "labels": batch[1], "index": batch_idx}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(outputs)


@replayed
class SkipsSomeBatches(Net):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 1 else self.loss(batch)


@replayed
class LogsWeightBeforeUpdate(Net):
    def training_step(self, batch, batch_idx):
        self.log("weight", self.net[0].weight[0, 0], on_epoch=True)
        self.log_dict({"index": float(batch_idx), "largest": batch[0].max()}, reduce_fx="max", on_epoch=True)
        return self.loss(batch)


# Values that decide what the step does


@cut(r"\.item\(\)")
class Item(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss / (loss.item() + 1)  # here


@cut("branches on the value")
class BranchOnValue(Net):
    def training_step(self, batch, batch_idx):
        if batch[0].mean() > 0:  # here
            return self.loss(batch) * 3
        return self.loss(batch)


@cut("shape depends on data")
class BooleanMask(Net):
    def training_step(self, batch, batch_idx):
        kept = batch[0][batch[1] != 0]  # here
        return self.net(kept).cumsum(0).square().mean()


@cut("print")
class Prints(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        print("batch", batch_idx, loss)  # here
        return loss


@cut("which keeps changing")
class NewStringEachStep(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.tag = "x" * batch_idx

    def training_step(self, batch, batch_idx):
        scale = len(self.tag)  # here
        return self.loss(batch) * scale


# Hooks on weights, gradients and the optimizer


@replayed
class ClampsWeightsAfterStep(Net):
    def on_train_batch_end(self, *_):
        self.net[0].weight.data.clamp_(-0.15, 0.15)
        self.net[2].weight.data = self.net[2].weight.data * 0.9
        with torch.no_grad():
            self.net[0].bias[:4] = 0


@replayed
class ReloadsWeights(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            self.saved = copy.deepcopy(self.state_dict())
        if batch_idx in (6, 9):
            self.load_state_dict(self.saved)


@replayed
class KeepsLiveStateDict(Net):
    def on_train_start(self):
        self.live = self.state_dict()
        self.row = self.net[0].weight.detach()[0]

    def on_train_batch_end(self, *_):
        self.seen.append([tensor.cpu().clone() for tensor in (*self.live.values(), self.row)])


@replayed
class KeepsClones(Net):
    def on_train_batch_end(self, *_):
        weight = self.net[0].weight.detach()
        self.seen.append([weight.clone(), weight * 1, torch.empty_like(weight).copy_(weight), weight.to(copy=True)])


@replayed
class KeepsGradients(Net):
    def on_train_batch_end(self, *_):
        self.seen.append([parameter.grad for parameter in self.parameters()])


@replayed
class KeepsViewsOfGradients(Net):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 3 == 0:
            self.seen.append([self.net[0].weight.grad.detach(), self.net[2].weight.grad[0]])


@replayed
class ReadsOptimizerState(Net):
    def on_train_batch_end(self, *_):
        self.seen.append(copy.deepcopy(self.trainer.optimizers[0].state_dict()["state"]))


@replayed
class EditsOptimizerState(Net):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        state = self.trainer.optimizers[0].state
        if batch_idx == 2:
            state[self.net[0].weight]["exp_avg"].mul_(-1)
        if batch_idx == 4:
            state[self.net[0].bias]["exp_avg"] = torch.zeros(32, device=self.device)
        if batch_idx == 6:
            del state[self.net[2].weight]
        if batch_idx == 9:
            state.clear()


class Square(Net):
    def build(self):
        return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 4:
            self.rearrange(*(self.net[index].weight for index in (0, 2)))

    def means(self, *weights):
        return [self.trainer.optimizers[0].state[weight]["exp_avg"] for weight in weights]


@replayed
class ExchangesOptimizerState(Square):
    def rearrange(self, *weights):
        one, other = self.means(*weights)
        one.data, other.data = other.data, one.data


@replayed
class TransposesOptimizerState(Square):
    def rearrange(self, weight, _):
        self.means(weight)[0].t_()


@replayed
class RearrangesGradients(Square):
    def rearrange(self, weight, _):
        weight.grad.t_()

    def on_train_batch_start(self, batch, batch_idx):
        self.seen += [self.net[0].weight.grad.tolist()] if batch_idx else []


@replayed
class EditsStepCount(Net):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 4:
            self.trainer.optimizers[0].state[self.net[0].weight]["step"].zero_()


@replayed
class ReloadsOptimizer(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            self.saved = copy.deepcopy(self.trainer.optimizers[0].state_dict())
        if batch_idx in (6, 9):
            self.trainer.optimizers[0].load_state_dict(copy.deepcopy(self.saved))


@replayed
class EditsGroups(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.optimizers[0].param_groups[0].update(
            lr=0.01 * (batch_idx % 3), betas=(0.5 + batch_idx / 30, 0.99), weight_decay=batch_idx / 10, eps=1e-3
        )
        if batch_idx == 7:
            self.trainer.optimizers[0].param_groups[0]["maximize"] = True


@replayed
class AddsGroup(Net):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net[2].parameters(), lr=0.01)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 5:  # By now these have summed five gradients that nothing zeroed.
            self.seen.append(self.net[0].weight.grad.clone())
            self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters(), "lr": 0.03})


@replayed
class ReplacesOptimizer(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 5:
            self.trainer.optimizers = [torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)]


@replayed
class FreezesAndThaws(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].requires_grad_(not 3 <= batch_idx < 7)


@replayed
class UsesLayerOnSomeSteps(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) if batch_idx % 2 else self.net[0](batch[0]).square().mean()


@replayed
class ReplacesParameter(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 5:
            self.net[2].bias = nn.Parameter(torch.ones(4, device=self.device))


@replayed
class EditsGradientsAfterBackward(Net):
    def on_after_backward(self):
        self.net[0].weight.grad.mul_(self.global_step % 3 - 1)
        self.net[2].bias.grad = None


@replayed
class LogsGradientNorm(Net):
    flags = {"gradient_clip_val": 0.3}

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(L.pytorch.utilities.grad_norm(self, 2))


@replayed
class ClipsByHand(Net):
    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        self.clip_gradients(optimizer, gradient_clip_val=0.1 + self.global_step / 20, gradient_clip_algorithm="norm")


@replayed
class WarmsUpInOptimizerStep(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.param_groups[0]["lr"] = 0.002 * batch_idx
        optimizer.step(closure=closure)


@replayed
class StepsEveryOtherBatch(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        if batch_idx % 2:
            optimizer.step(closure=closure)
        else:
            closure()


@replayed
class StepsTwiceOnOneBatch(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(optimizer_closure)
        with optimizer.register_step_pre_hook(lambda *_: None):  # This one is not part of the step's program.
            optimizer.step(optimizer_closure)


@replayed
class EditsGradientsInClosure(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        def flipped():
            loss = closure()
            self.net[0].weight.grad.neg_()
            return loss

        optimizer.step(closure=flipped)


@replayed
class OptimizerHooks(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(lambda *_: self.net[0].weight.data.mul_(0.9))
        return optimizer


@replayed
class OptimizerSubclass(Net):
    def configure_optimizers(self):
        class Shrinking(torch.optim.SGD):
            def step(self, closure):
                loss = super().step(closure)
                self.param_groups[0]["params"][0].data.mul_(0.9)
                return loss

        return Shrinking(self.parameters(), lr=0.1)


@replayed
class CallbackAddedLater(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 5:
            flip = L.pytorch.callbacks.LambdaCallback(on_after_backward=lambda *_: self.net[0].weight.grad.neg_())
            self.trainer.callbacks.append(flip)


@cut("hook on a tensor's gradient")
class TensorHookAddedLater(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 5:
            self.net[0].weight.register_hook(lambda grad: grad * (self.global_step % 3 - 1))  # here


@cut("hook on a tensor's gradient")
class TensorHookFromTheStart(Net):
    def __init__(self):
        super().__init__()
        self.net[0].weight.register_post_accumulate_grad_hook(lambda p: p.grad.neg_() is None or None)  # here


@either
class TensorHookInStep(Net):
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        logits.register_hook(lambda grad: grad * (batch_idx % 3 - 1))
        return F.cross_entropy(logits, batch[1])


@either
class ParameterHookInStep(Net):
    def training_step(self, batch, batch_idx):
        if batch_idx == 3:
            self.net[0].weight.register_hook(torch.neg)
        return self.loss(batch)


@either
class BackwardHookOnModule(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 4:
            self.net[2].register_full_backward_hook(lambda module, grads, _: (grads[0] * (self.global_step % 3 - 1),))


@either
class RetainsGradient(Net):
    def training_step(self, batch, batch_idx):
        self.logits = self.net(batch[0])
        self.logits.retain_grad()
        return F.cross_entropy(self.logits, batch[1])

    def on_train_batch_end(self, *_):
        self.seen.append(self.logits.grad)


@either
class ReadsGradientInStep(Net):
    def training_step(self, batch, batch_idx):
        grad = self.net[2].bias.grad
        return self.loss(batch) * (1 if grad is None else 1 + 10 * grad.abs().sum())


@either
class GradientPenalty(Net):
    def training_step(self, batch, batch_idx):
        x = batch[0].requires_grad_()
        loss = self.loss((x, batch[1]))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return loss + 10 * slope.square().sum()


class Reversal(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad * Reversal.strength


@either
class CustomFunctionReadsState(Net):
    def on_train_batch_start(self, batch, batch_idx):
        Reversal.strength = 1 - batch_idx / 4

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net[1:](Reversal.apply(self.net[0](batch[0]))), batch[1])


@cut("between forward and backward")
class OverridesBackward(Net):
    def backward(self, loss):  # here
        (loss * (self.global_step % 3 - 1)).backward()


@cut("between forward and backward")
class KeepsOldGradients(Net):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):  # here
        if batch_idx % 3 == 0:
            optimizer.zero_grad()


@cut("manual optimization")
class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):  # here
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


@replayed
class LBFGS(Net):
    flags = {"limit_train_batches": 2, "tolerance": 2e-4}

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)


@either
class WeightAndSpectralNorm(Net):
    def build(self):
        norms = nn.utils.parametrizations
        return nn.Sequential(norms.weight_norm(nn.Linear(16, 32)), nn.Tanh(), norms.spectral_norm(nn.Linear(32, 4)))


@either
class PrunedHalfway(Net):
    def on_train_batch_start(self, batch, batch_idx):
        from torch.nn.utils import prune

        if batch_idx == 5:
            prune.custom_from_mask(self.net[0], "weight", (torch.arange(16) % 2).expand(32, 16).to(self.device))


@replayed
class SameTensorTwiceInBatch(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (*batch, batch[0] if self.global_step % 2 == 0 else batch[0] * -1)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.net(batch[2]).mean()


def compare(case, **options):
    return matches_cpu(case, **getattr(case, "flags", {}), **options)


@pytest.mark.parametrize("case", REPLAYED)
def test_replayed(case):
    run = compare(case)
    assert run.report.fallbacks == [] and run.warnings == []
    assert run.steps == (run.trainer.fit_loop.total_batch_idx + 1, 0)


@pytest.mark.parametrize(("case", "reason"), CUT)
def test_cut_and_explained(case, reason):
    run = compare(case)
    assert marked_line(case) in [fallback.location for fallback in run.report.fallbacks]
    assert run.report.pieced_steps > 0 and sum(run.steps) == 12
    with pytest.raises(RuntimeError, match=f"replay='require'.*{reason}"):
        fit(case, "require")


@pytest.mark.parametrize("case", EITHER)
def test_same_result_on_either_path(case):
    run = compare(case)
    assert bool(run.steps[1]) == bool(run.report.fallbacks)
    assert run.report.traced_steps or all("which keeps changing. Compiling takes" in each for each in run.warnings)


@pytest.mark.parametrize("case", [*REPLAYED, *EITHER])
def test_same_result_when_forced_into_pieces(case):
    report = compare(case, callbacks=lambda: [InPieces()]).report
    assert report.replayed_steps == 0 and report.pieced_steps > report.traced_steps


def test_an_error_in_the_step_is_the_users_own():
    class Broken(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx == 4:
                raise KeyError("no such feature")
            return self.loss(batch)

    with pytest.raises(KeyError, match="no such feature"):
        fit(Broken)


def test_backward_through_a_replayed_result_is_refused():
    class Late(KeepsTensor):
        def on_train_batch_end(self, *_):
            self.last.sum().backward()

    with pytest.raises(RuntimeError, match="replay keeps no autograd graph"):
        fit(Late)

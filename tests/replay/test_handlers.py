"""A step that catches an error of its own goes on as on the CPU."""

from contextlib import suppress

import pytest
import torch
from harness import Net, marked_line, matches_cpu
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.xla


class Retrying(Net):
    """Every other step meets a singular matrix."""

    factorise = staticmethod(torch.linalg.cholesky)

    def training_step(self, batch, batch_idx):
        scores = self.net(batch[0])
        matrix = scores.T @ scores * (batch_idx % 2) + torch.eye(4, device=self.device) * (batch_idx % 2)
        return (scores @ self.attempt(matrix)).tanh().mean()

    def attempt(self, matrix):
        try:
            return self.factorise(matrix)  # here
        except RuntimeError as error:
            self.seen.append(type(error).__name__)
            return matrix + 1


def trained(**members):
    return matches_cpu(type("Model", (Retrying,), members), max_steps=4)


def test_the_handler_runs_and_the_report_names_the_line():
    run = trained()
    assert run.module.seen == ["_LinAlgError"] * 2
    found = {each.location: each.reason for each in run.report.fallbacks}
    assert found[marked_line(Retrying.attempt)] == "factorises a matrix within `try`"


FACTORISATIONS = {
    "a method": lambda _, matrix: matrix.inverse(),
    "several results": lambda _, matrix: torch.linalg.svd(matrix / matrix[0, 0])[1].diag(),
    "within a library": lambda _, m: torch.distributions.MultivariateNormal(m[0], m, validate_args=False).scale_tril,
}


@pytest.mark.parametrize("name", FACTORISATIONS)
def test_wherever_the_call_stands(name):
    assert len(trained(factorise=FACTORISATIONS[name]).module.seen) == 2


def test_an_error_may_be_suppressed():
    def attempt(self, matrix):
        with suppress(torch.linalg.LinAlgError):
            matrix = torch.linalg.inv(matrix)
        return matrix

    trained(attempt=attempt)


@pytest.mark.parametrize("mode", ["no_grad", "autocast"])
def test_a_mode_ends_when_an_error_leaves_its_block(mode):
    def factorise(self, matrix):
        with torch.no_grad() if mode == "no_grad" else torch.autocast(matrix.device.type, torch.bfloat16):
            return torch.linalg.cholesky(matrix)

    assert len(trained(factorise=factorise).module.seen) == 2


def test_a_mode_ends_although_its_checkpointed_region_needs_the_host():
    def region(matrix):
        with torch.autocast(matrix.device.type, torch.bfloat16):
            return matrix * torch.linalg.eigvalsh(matrix.detach())

    trained(attempt=lambda _, matrix: checkpoint(region, matrix + 0.01, use_reentrant=False))


def test_other_work_within_try_is_replayed_whole():
    def inverse(self, matrix):
        return torch.linalg.matrix_power(matrix, 2) / (1 + torch.linalg.matrix_norm(matrix))

    assert trained(factorise=inverse).steps == (4, 0)

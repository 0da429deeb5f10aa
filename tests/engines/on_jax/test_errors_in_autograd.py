"""Each runs in a process of its own, which the fault would end."""

import pytest
from harness import in_new_process

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]

START = """
        import lightning as L, pytest, signal, sparkgap.fabric, torch

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores the signal.
        fabric = L.Fabric(strategy=sparkgap.fabric.SingleDeviceXLAStrategy())
        fabric.launch()
        weight = torch.ones(3, device=fabric.device, requires_grad=True)
"""


def test_the_error_of_a_gradients_hook_is_raised():
    in_new_process(f"""{START}
        def fail(*_):
            raise FloatingPointError("not finite")

        for hook in "register_hook", "grad_fn.register_hook", "grad_fn.register_prehook":
            hidden = weight * 2
            eval("hidden." + hook)(fail)
            with pytest.raises(FloatingPointError, match="not finite"):
                torch.autograd.grad(hidden.sum(), weight)
        with weight.register_post_accumulate_grad_hook(fail), pytest.raises(FloatingPointError):
            weight.sum().backward()
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, fail), pytest.raises(FloatingPointError):
            weight.exp().sum().backward()
        with pytest.raises(RuntimeError, match="only for scalar outputs"):
            (weight * 2).backward()
        assert torch.autograd.grad((weight * 2).sum(), weight)[0].tolist() == [2, 2, 2]
    """)


def test_ctrl_c_is_raised_wherever_autograd_is():
    in_new_process(f"""{START}
        import os, random, threading

        def work():
            result = weight
            for _ in range(20):
                result = result.view(1, 3).view(3)
            torch.autograd.grad(result, weight, weight.detach())

        work()
        delays = random.Random(0)
        for _ in range(50):
            timer = threading.Timer(delays.random() * 0.003, os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                for _ in range(10_000):
                    work()
            timer.join()
    """)

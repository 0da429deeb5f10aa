"""Say "compiling" in the progress bar."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..namespace import RichProgressBar, TQDMProgressBar, Trainer

_SUFFIX = " (compiling)"


@contextmanager
def showing_compile(trainer: Trainer) -> Iterator[None]:
    callback = trainer.progress_bar_callback
    stage = "train" if trainer.training else "test" if trainer.testing else "predict" if trainer.predicting else "val"
    with ExitStack() as undo:
        if isinstance(callback, TQDMProgressBar) and callback.is_enabled:
            with suppress(TypeError, AttributeError):  # The bar does not exist yet, or is switched off.
                bar = getattr(callback, f"{stage}_progress_bar")
                undo.callback(bar.set_description_str, bar.desc)
                bar.set_description_str(bar.desc.removesuffix(": ") + _SUFFIX)
        elif isinstance(callback, RichProgressBar) and callback.is_enabled and callback.progress is not None:
            for task in callback.progress.tasks[-1:]:
                undo.callback(callback.progress.update, task.id, description=task.description, refresh=True)
                callback.progress.update(task.id, description=task.description.rstrip() + _SUFFIX, refresh=True)
        yield

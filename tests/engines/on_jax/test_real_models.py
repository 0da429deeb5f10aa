"""Well-known architectures train as on the CPU, and none of their operators runs on the host."""

import pytest
import torch
from harness import matches_cpu
from models import Gentle
from torch.nn import functional as F

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]

SMALL = {"vocab_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "hidden_size": 8}
LANGUAGE_MODELS = {
    "GPT2LMHeadModel": {"n_positions": 16, "bos_token_id": 0, "eos_token_id": 0},
    "BertForMaskedLM": {"intermediate_size": 8},
    "T5ForConditionalGeneration": {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0},
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_models(name):
    import transformers

    class Language(Gentle):
        def build(self):
            kind = getattr(transformers, name)
            return kind(kind.config_class(**SMALL, **LANGUAGE_MODELS[name])).eval()

        def loss(self, batch):
            tokens = (batch[0] > 0).long() * 4 + batch[1][:, None]
            mask = torch.arange(16, device=tokens.device) < 12 + batch[1][:, None]
            return self.net(input_ids=tokens, attention_mask=mask.long(), labels=tokens).loss

    run = matches_cpu(Language, tolerance=1e-4, limit_train_batches=2, limit_val_batches=0)
    assert run.report.cpu_operators == {}


@pytest.mark.parametrize("shape", [[4, 3], [2, 3, 2]])
def test_cross_entropy_with_weights_smoothing_and_ignored_labels(runtime, same_on_both, shape):
    def loss(x):
        labels = torch.tensor([2, -100, 0, 2]).view(x[:, 0].shape).to(x.device)
        return F.cross_entropy(x, labels, torch.tensor([0.5, 1.0, 3.0]).to(x.device), label_smoothing=0.2)

    same_on_both(loss, shape)
    assert runtime.new_cpu_operators() == {}

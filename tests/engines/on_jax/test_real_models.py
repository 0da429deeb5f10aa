"""Well-known architectures train as on the CPU, and none of their operators runs on the host."""

import pytest
import torch
from harness import fit, matches_cpu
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


def test_a_model_of_images_and_text_is_replayed_from_its_first_step():
    import transformers

    class Captioning(Gentle):
        first_words = 4

        def build(self):
            vision = transformers.CLIPVisionConfig(
                **SMALL, intermediate_size=8, image_size=4, patch_size=2, num_channels=1
            )
            text = transformers.LlamaConfig(**SMALL, intermediate_size=8)
            config = transformers.LlavaConfig(
                vision_config=vision, text_config=text, image_token_index=15, vision_feature_layer=-1
            )
            return transformers.LlavaForConditionalGeneration(config)

        def loss(self, batch):
            places = torch.arange(16, device=self.device) - batch[1][:, None]
            tokens = (batch[0] > 0).long().masked_fill((places >= 0) & (places < self.first_words), 15)
            return self.net(input_ids=tokens, pixel_values=batch[0].view(-1, 1, 4, 4), labels=tokens).loss

    flags = {"limit_train_batches": 2, "limit_val_batches": 0}
    assert matches_cpu(Captioning, "require", 1e-4, **flags).steps == (2, 0)
    with pytest.raises(ValueError, match=r"A check at .* has failed"):
        fit(type("Miscounted", (Captioning,), {"first_words": 3}), "require", **flags)


@pytest.mark.parametrize("expands", [True, False])
@pytest.mark.parametrize("shape", [[3, 4, 2], [3, 4, 1], [3, 1, 2], [3, 1, 1], [4, 1], []])
def test_masked_scatter(runtime, same_on_both, shape, expands):
    def fill(x, source):
        mask = (torch.arange(x.numel())[: torch.Size(shape).numel()] % 3 != 1).view(shape).to(x.device)
        return x.masked_scatter(mask.expand_as(x) if expands else mask, source)

    same_on_both(fill, [3, 4, 2], [5, 5])
    assert runtime.new_cpu_operators() == {}


def test_masked_scatter_refuses_a_source_that_is_too_short(runtime):
    x = torch.ones(3, 2).to(runtime.device)
    with pytest.raises(IndexError, match="selects more elements than its source has"):
        x.masked_scatter(x[:, :1] > 0, x.flatten()[:5]).cpu()


@pytest.mark.parametrize("shape", [[4, 3], [2, 3, 2]])
def test_cross_entropy_with_weights_smoothing_and_ignored_labels(runtime, same_on_both, shape):
    def loss(x):
        labels = torch.tensor([2, -100, 0, 2]).view(x[:, 0].shape).to(x.device)
        return F.cross_entropy(x, labels, torch.tensor([0.5, 1.0, 3.0]).to(x.device), label_smoothing=0.2)

    same_on_both(loss, shape)
    assert runtime.new_cpu_operators() == {}

"""Unmodified models, loaded by name. The first run downloads them."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch
from harness import assert_same, fit, python
from torch.utils.data import DataLoader

import sparkgap

pytestmark = pytest.mark.xla

TEXTS = ["A spark.", "The gap is much wider than it looks.", "Steps repeat.", "One more short line of text."] * 2


class Tuned(L.LightningModule):
    def __init__(self):
        super().__init__()
        from transformers import AutoTokenizer

        self.tokenizer, self.model, self.seen = AutoTokenizer.from_pretrained(self.name), self.load().train(), []
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def train_dataloader(self):
        fields = {"input_ids": self.tokenizer.pad_token_id, "attention_mask": 0, **self.padded_labels}
        return DataLoader(TEXTS, batch_size=2, collate_fn=sparkgap.PadToBuckets(self.collate, fields))

    def collate(self, texts):
        batch = self.tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
        batch["labels"] = self.labels(batch)
        return batch


class GPT2(Tuned):
    name, padded_labels = "distilbert/distilgpt2", {"labels": -100}

    def load(self):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)

    def labels(self, batch):
        return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


class BERT(Tuned):
    name, padded_labels = "distilbert/distilbert-base-uncased", {}

    def load(self):
        from transformers import AutoModelForSequenceClassification

        dropouts = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
        return AutoModelForSequenceClassification.from_pretrained(self.name, **dropouts)

    def labels(self, batch):
        return torch.tensor([0, 1])


@pytest.mark.parametrize("model", [GPT2, BERT])
def test_replayed_with_the_cpus_result(model):
    run = fit(model, "require")
    assert (run.steps, run.report.cpu_operators) == ((4, 0), {})
    assert_same(run.observed(), fit(model, "cpu").observed(), 2e-5)


def test_the_example_learns_a_text_file():
    Path("text.txt").write_text("\n".join(TEXTS * 2), encoding="utf-8-sig")
    example = Path(__file__).parents[2] / "examples" / "finetune_lm.py"
    options = ("--epochs", "2", "--batch-size", "4", "--output", "tuned")
    output = python(str(example), "text.txt", *options, XLA_FLAGS=None).stdout
    first, last = map(float, re.findall(r"epoch \d: loss ([\d.]+)", output))
    assert last < first and re.search(r"replayed steps +8 training", output)
    assert Path("tuned/model.safetensors").exists()

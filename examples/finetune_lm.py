"""Fine-tune a Hugging Face language model on a text file, one sample per line.

pip install transformers
python examples/finetune_lm.py my_text.txt --output tuned
"""

import argparse
import codecs
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparkgap


class LanguageModel(L.LightningModule):
    def __init__(self, name: str, learning_rate: float) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()
        self.learning_rate = learning_rate

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def on_train_epoch_end(self) -> None:
        self.print(f"epoch {self.current_epoch}: loss {self.trainer.callback_metrics['loss_epoch']:.3f}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)


def read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {str(path)!r}: {error}. Give a text file in UTF-8.") from error
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not lines:
        raise SystemExit(f"{str(path)!r} has no text. Give a file with one sample per line.")
    return lines


def make_loader(lines: list[str], tokenizer: Any, batch_size: int, max_length: int) -> DataLoader:
    # A long line becomes several samples, so that no text is lost.
    encoded = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(lines, verbose=False)["input_ids"]]
    samples = [ids[start : start + max_length] for ids in encoded for start in range(0, len(ids) - 1, max_length - 1)]

    def collate(rows: list[list[int]]) -> dict[str, torch.Tensor]:
        batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    # Each length would be a program of its own. These values are the ones that the model ignores.
    padded = sparkgap.PadToBuckets(collate, {"input_ids": tokenizer.pad_token_id, "attention_mask": 0, "labels": -100})
    return DataLoader(samples, batch_size=batch_size, shuffle=True, collate_fn=padded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output", type=Path, default=Path("tuned"), help="the folder for the tuned model")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=128, choices=(16, 32, 64, 128, 256, 512, 1024))
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    arguments = parser.parse_args()

    lines = read_lines(arguments.text)
    strategy = sparkgap.SingleDeviceXLAStrategy()
    L.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    module = LanguageModel(arguments.model, arguments.learning_rate)
    trainer = L.Trainer(strategy=strategy, max_epochs=arguments.epochs, default_root_dir=arguments.output)
    trainer.fit(module, make_loader(lines, tokenizer, arguments.batch_size, arguments.max_length))

    module.model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)
    print(strategy.report())
    print(f"The tuned model is in {arguments.output}")


if __name__ == "__main__":
    main()

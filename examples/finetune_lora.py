"""Fine-tune DistilGPT2 with LoRA on Python's own documentation, planned in tokens.

It needs the extra `lora`, and downloads the model (350 MB) from huggingface.co. Kill it at any time
and run it again: it ends with the same bits.
"""

import argparse
import hashlib
import logging
import math
from pydoc_data.topics import topics

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fnhooks as fh

MODEL, LONGEST, PADDING = "distilbert/distilgpt2", 96, -100


def loaders(encode):
    """Paragraphs for training, and held-out ones from other topics."""
    texts = [topics[name] for name in sorted(topics)]
    parts = (texts[1:], texts[:1] + texts[-1:])
    train, val = (
        {" ".join(p.split()) for text in part for p in text.split("\n\n")} for part in parts
    )
    train, val = ([p for p in sorted(part) if len(p) > 80] for part in (train - val, val))

    def collate(paragraphs):
        tokens = [torch.tensor(encode(paragraph)[:LONGEST]) for paragraph in paragraphs]
        labels = pad_sequence(tokens, batch_first=True, padding_value=PADDING)
        return {"input_ids": labels.clamp_min(0), "attention_mask": labels >= 0, "labels": labels}

    return DataLoader(train, 2, shuffle=True, collate_fn=collate), DataLoader(
        val[:24], 4, collate_fn=collate
    )


def tokens(batch):
    """Those that are predicted: all but each paragraph's first."""
    return (batch["labels"][:, 1:] != PADDING).sum()


def loss_fn(model, batch):
    return model(**batch, use_cache=False).loss


def train(base, encode, folder, budget, *hooks):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=8, lora_dropout=0.05, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(base, lora).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    loader, val = loaders(encode)
    mean_loss = fh.average(loss_fn, val, batch_size=tokens)
    judge = fh.evaluate(lambda model: {"perplexity": math.exp(mean_loss(model))})

    def warm_up_and_decay(state, step):
        return min(0.1 + 10 * state.progress, 1 - state.progress)

    hook = fh.chain(
        fh.count("tokens", tokens),
        fh.lr_schedule(warm_up_and_decay),
        fh.on_spike("loss")(fh.roll_back(folder)),
        (fh.at(0) | fh.every(1 / 6, of="run"))(
            judge,
            fh.save_best(folder, "val/perplexity", mode="min", keep=3, trainable_only=True),
            fh.throughput(of="tokens"),
            fh.log(fh.console(), fh.jsonl(f"{folder}/metrics.jsonl")),
        ),
        fh.every(1 / 12, of="run")(fh.checkpoint(folder, trainable_only=True)),
        fh.at_end(fh.restore_best(folder, "val/perplexity", average=True), judge),
        *hooks,
        fh.pause_on_signal(),
    )
    step = fh.backprop(loss_fn, batch_size=tokens, clip_norm=1.0, skip_nonfinite=True)
    state = fh.State(model, optimizer)
    return fh.fit(
        state, loader, step, hook, max_counts={"tokens": budget}, accumulate=3, resume=folder
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", default="runs/finetune_lora")
    parser.add_argument("--tokens", type=int, default=24_000)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fnhooks").setLevel(logging.INFO)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    state = train(base, tokenizer.encode, options.folder, options.tokens)
    adapter = (p.detach().numpy().tobytes() for p in state.model.parameters() if p.requires_grad)
    print(f"perplexity of the best three, averaged: {state.metrics['val/perplexity']:.2f}")
    print(f"adapter: {hashlib.sha256(b''.join(adapter)).hexdigest()[:16]}")


if __name__ == "__main__":
    main()

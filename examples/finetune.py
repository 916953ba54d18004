"""Fine-tunes a Hugging Face language model on a text file, on any number of ranks.

    python examples/finetune.py notes.txt
    torchrun --nproc-per-node 2 examples/finetune.py notes.txt

Run it again to resume. The output folder then opens with from_pretrained.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import shoal
import shoal.checkpoint


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, default="finetuned", help="a folder")
    parser.add_argument("--steps", type=int, default=200, help="in all, counting earlier runs")
    parser.add_argument("--batch", type=int, default=4, help="sequences a rank")
    parser.add_argument("--length", type=int, default=128, help="tokens a sequence")
    parser.add_argument("--lr", type=float, default=5e-5, help="after the warm-up")
    parser.add_argument("--save-every", type=int, default=50, help="steps")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length - 1, options.save_every) < 1:
        parser.error("--steps, --batch and --save-every must be at least 1, and --length 2")
    return options


def main(options: argparse.Namespace) -> None:
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {options.text} as UTF-8 text: {error}")
    if "\0" in text:
        sys.exit(f"{options.text} has NUL characters; save it as UTF-8 text")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if options.length > tokenizer.model_max_length:
        sys.exit(f"{options.model} takes a --length of at most {tokenizer.model_max_length}")
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) < options.length:
        sys.exit(f"{options.text} has {len(tokens)} tokens; give more text or a smaller --length")
    sequences = tokens.unfold(0, options.length, 1)

    shoal.init()
    rank = dist.get_rank()
    torch.manual_seed(rank)  # Each rank draws its own batches.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.train()
    optimizer = shoal.optim.AdamW(model.parameters(), lr=options.lr, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=10)

    checkpoint, done = options.output / "checkpoint", 0
    if shoal.checkpoint.exists(checkpoint):
        done = shoal.load_checkpoint(checkpoint, model, optimizer, scheduler)["step"]

    for step in range(done + 1, options.steps + 1):
        batch = sequences[torch.randint(len(sequences), (options.batch,))]
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if rank == 0:
            print(f"step {step}  loss {loss.item():.3f}", flush=True)
        if step % options.save_every == 0 or step == options.steps:
            shoal.save_checkpoint(checkpoint, model, optimizer, scheduler, {"step": step})

    if rank == 0:
        shoal.export_model(checkpoint, options.output)
        model.config.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)
        print(f"The model is in {options.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(parse_options())

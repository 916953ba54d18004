"""The stock Trainer and Accelerate on the backend, and Shoal's Trainer against them."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed_script import Model, adamw, assert_close, batch, is_split, train_alone, weights
from ranks import nodes_of_ranks, run_ranks

import shoal

AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
}
OWN_OPTIMIZER = {
    **AUTO,
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(["lr", "betas", "weight_decay"], "auto"),
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
}


def llama(seed=0):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=23, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    return LlamaForCausalLM(config)


def trainer_for(kind, folder, model=None, arguments=(), **options):
    from transformers import TrainingArguments

    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 6,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_steps": 4,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    args = TrainingArguments(folder, **{**settings, **dict(arguments)})
    # An epoch ends in the middle of an accumulation.
    data = [{"input_ids": row, "labels": row} for i in range(10) for row in batch(i, 0)]
    return kind(model or llama(), args, train_dataset=data, eval_dataset=data, **options)


def history(trainer):
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return [float(log[key]) for log in logs for key in ("loss", "learning_rate", "grad_norm")]


def with_accelerate(rank):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, reference = Model(seed=rank), Model()
    prepared, optimizer = accelerator.prepare(model, adamw(model))
    for turn in range(2):
        accelerator.backward(prepared(batch(turn, rank)))
        accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    train_alone(reference, adamw(reference), 2, accumulation=1)
    assert_close(model, reference)
    assert accelerator.gather(torch.tensor([rank])).tolist() == [0, 1]


def with_smoothed_labels(folder, *kinds):
    arguments = {"label_smoothing_factor": 0.1, "max_steps": 2, "save_strategy": "no"}
    stock, ours = (trainer_for(kind, folder, arguments=arguments) for kind in kinds)
    stock.train()
    ours.train()
    assert history(ours) == pytest.approx(history(stock), rel=1e-3)


def with_subclasses(folder, *kinds):
    """Their optimizers and schedulers train, resume and follow a second train()."""

    def subclasses(base):
        class Replaces(base):
            def create_optimizer(self, model=None):
                self.optimizer = self.optimizer or torch.optim.SGD(self.model.parameters(), 0.3)
                return self.optimizer

            def create_scheduler(self, num_training_steps, optimizer=None):
                self.lr_scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.8)
                return self.lr_scheduler

        class Extends(base):
            def create_optimizer(self, model=None):
                if self.optimizer is None:
                    self.model.model.norm.requires_grad_(False)
                    optimizer = super().create_optimizer(model)
                    norm = self.model.model.norm.requires_grad_()
                    optimizer.add_param_group({"params": [norm.weight], "lr": 0.1})
                return self.optimizer

        return Replaces, Extends

    arguments = {"max_steps": 3, "save_steps": 2}
    for stock_kind, kind in zip(*map(subclasses, kinds), strict=True):
        stock = trainer_for(stock_kind, folder / "stock", None, arguments)
        ours, resumed = (
            trainer_for(kind, folder / name, None, arguments, ds_config=AUTO) for name in "ab"
        )
        stock.train()
        ours.train()
        resumed.train(str(folder / "a" / "checkpoint-2"))
        assert ours.engine.global_steps == 3
        assert_close(resumed.model, ours.model, 0)
        stock.train()
        ours.train()
        assert history(ours) == pytest.approx(history(stock), rel=1e-3)
        assert_close(ours.model, stock.model, 1e-4)


class Regression(torch.nn.Linear):
    def forward(self, features, labels):
        return {"loss": torch.nn.functional.mse_loss(super().forward(features), labels)}


def with_float_inputs(folder, kind):
    arguments = {"bf16": True, "save_strategy": "no"}
    trainer = trainer_for(kind, folder, Regression(4, 2), arguments)
    trainer.train_dataset = [{"features": torch.ones(4), "labels": torch.full([2], 3.0)}] * 8
    trainer.train()
    assert history(trainer)[-3] < history(trainer)[0]


def with_a_second_run_and_no_warm_up(folder, kind):
    params = {**OWN_OPTIMIZER["scheduler"]["params"], "warmup_num_steps": 0}
    config = {**OWN_OPTIMIZER, "scheduler": {"type": "WarmupDecayLR", "params": params}}
    arguments = {"warmup_steps": 0, "max_steps": 2, "save_strategy": "no"}
    trainer = trainer_for(kind, folder, arguments=arguments, ds_config=config)
    trainer.train()
    trainer.args.max_steps = 6
    trainer.train()
    assert history(trainer)[1::3] == pytest.approx([0, 0, 0.01, 0.01, 0.0075, 0.005])


def with_skips_that_are_learnt_late(folder, kind):
    config = {**AUTO, "fp16": {"enabled": True, "initial_scale_power": 19}, "zero_optimization": {}}
    arguments = {"fp16": True, "save_strategy": "no", "max_steps": 8, "logging_steps": 8}
    prompt, late = (trainer_for(kind, folder, None, arguments, ds_config=config) for _ in range(2))
    prompt.train()
    with mock.patch.object(shoal.optim._parameters, "is_host", lambda _: False):
        late.train()
    assert 0 < late.engine.skipped_steps == prompt.engine.skipped_steps < 7
    assert late.engine.get_lr() == prompt.engine.get_lr()
    assert_close(late.model, prompt.model, 2e-3)


def with_trainers(rank, size, folder):
    import transformers

    from shoal.huggingface import Trainer

    # As torchrun sets them.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="localhost")
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    shoal.init()
    with_accelerate(rank)
    stock = trainer_for(transformers.Trainer, folder / "stock")
    stock.train()
    assert dist.get_backend(stock.model_wrapped.process_group) == "shoal"

    ours = trainer_for(
        Trainer, folder / "ours", None, {"activation_checkpointing": True}, ds_config=AUTO
    )
    ours.train()
    assert isinstance(ours.engine.optimizer, shoal.optim.AdamW)
    assert is_split(ours.model) == (nodes_of_ranks() == [0, 1])
    assert history(ours) == pytest.approx(history(stock), rel=1e-3)
    assert_close(ours.model, stock.model, 1e-4)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4)
    ours.save_model(folder / "final")
    dist.barrier()
    assert_close(ours.model, transformers.AutoModelForCausalLM.from_pretrained(folder / "final"), 0)

    # Filled from a base model's names, in bfloat16, with the config's optimizer; then resumed.
    transformers.AutoModel.from_pretrained(folder / "final").save_pretrained(folder / "base")
    dist.barrier()
    with shoal.engine.meta_parameters():
        empty = llama()
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    options = {"arguments": {"bf16": True, **best}, "ds_config": OWN_OPTIMIZER}
    whole = trainer_for(Trainer, folder / "whole", empty, weights=folder / "base", **options)
    whole.train()
    assert history(whole)[1::3] == pytest.approx([0, 0, 0.01, 0.01, 0.0075, 0.005])
    assert history(whole)[0] < history(ours)[0] and whole.model.dtype == torch.bfloat16
    resumed = trainer_for(Trainer, folder / "resumed", llama(seed=1), **options)
    resumed.train(str(folder / "whole" / "checkpoint-4"))
    assert history(resumed) == history(whole)
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)

    worst = {**best, "greater_is_better": True, "save_steps": 2, "save_only_model": True}
    half = trainer_for(Trainer, folder / "half", arguments={"fp16": True, **worst}, ds_config=AUTO)
    half.train()
    first = transformers.AutoModelForCausalLM.from_pretrained(folder / "half" / "checkpoint-2")
    assert_close(half.model, first, 0)
    assert half.engine.optimizer.loss_scale > 1 and half.model.dtype == torch.float16

    with_smoothed_labels(folder / "other", transformers.Trainer, Trainer)
    with_subclasses(folder / "subclasses", transformers.Trainer, Trainer)
    with_float_inputs(folder / "other", Trainer)
    if nodes_of_ranks() == [0, 0]:
        with_a_second_run_and_no_warm_up(folder / "other", Trainer)
        with_skips_that_are_learnt_late(folder / "other", Trainer)

    with pytest.raises(shoal.checkpoint.CheckpointError, match="cannot be resumed"):
        trainer_for(Trainer, folder / "other").train(str(folder / "stock" / "checkpoint-4"))
    with pytest.raises(shoal.engine.ConfigError, match=r'"gradient_clipping" is 1.0, .* give 0.5'):
        trainer_for(Trainer, folder / "other", ds_config={"gradient_clipping": 1}).train()


def on_each_layout(rank, size, folder):
    """Ranks forked from here need not import Transformers again."""
    from transformers import LlamaForCausalLM, Trainer  # noqa: F401

    for nodes in [0, 0], [0, 1]:
        run_ranks(with_trainers, 2, nodes=nodes, folder=folder / str(nodes[1]))


def test_trainers_and_accelerate(tmp_path):
    run_ranks(on_each_layout, 1, backend=None, limit=300, folder=tmp_path)

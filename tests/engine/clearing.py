"""Programs that clear gradients between micro-batches, for any library with DeepSpeed's API."""

import torch

CLEARERS = {
    "e": lambda engine, own: engine.zero_grad(),
    "o": lambda engine, own: engine.optimizer.zero_grad(),
    "s": lambda engine, own: own.zero_grad(),
    "m": lambda engine, own: engine.module.zero_grad(),
    "z": lambda engine, own: engine.module[0].zero_grad(set_to_none=False),
    "n": lambda engine, own: setattr(engine.module[0].weight, "grad", None),
}

# A program has three micro-batches. In it "f" is forward, "b" is engine.backward(), "d" is
# loss.backward(), "." is engine.step(), and "?" is one of the clearers. Each is given with the
# micro-batches that count at each stage, and with the exceptions for single clearers.
PROGRAMS = {
    "?fb.?fb.?fb.": (["001", "001", "111", "111"], {"s1": "111", "o3": "001"}),
    "f?b.f?b.f?b.": (["001", "001", "111", "111"], {"s1": "111", "o3": "001"}),
    "fb?.fb.fb.": (["011", "011", "111", "111"], {"s1": "111", "o3": "011"}),
    "fb.fb.fb?.": (["000", "111", "111", "111"], {"o3": "000"}),
    "f?d.f?d.f?d.": ([None, "001", "111", "111"], {"s1": "111", "o3": "001"}),
}


def cases():
    for program, (by_stage, exceptions) in PROGRAMS.items():
        for stage, usual in enumerate(by_stage):
            for clearer in CLEARERS if usual else ():
                yield (
                    program.replace("?", clearer),
                    stage,
                    exceptions.get(f"{clearer}{stage}", usual),
                )


def counted(library, program, stage, kind=torch.optim.SGD, **keys):
    """Micro-batch i has a gradient in element i alone, so the weights show which ones counted."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 1, bias=False))
    torch.nn.init.zeros_(model[0].weight)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 3,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 64},
        "zero_allow_untested_optimizer": True,
        **keys,
    }
    own = kind(model.parameters(), lr=3)
    engine = library.initialize(model=model, optimizer=own, config=config)[0]
    rows = torch.eye(3, dtype=model[0].weight.dtype)
    for action in program:
        if action == "f":
            loss = -engine(rows[engine.micro_steps, None]).sum()
        elif action in "bd":
            engine.backward(loss) if action == "b" else loss.backward()
        elif action == ".":
            engine.step()
        else:
            CLEARERS[action](engine, own)
    with torch.no_grad():
        return "".join(f"{round(value, 1):g}" for value in engine(rows).flatten().tolist())

"""Configs as people write them."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
from backend.checks import promptly

from shoal.engine import ConfigError, WarmupCosineLR, WarmupDecayLR, WarmupLR
from shoal.engine._check import _paths
from shoal.engine._config import ACCUMULATION, MICRO, TOTAL, read_config
from shoal.engine._keys import KEYS, Missing, Setting
from shoal.engine._schedules import scheduler_from

CLEAN = """{
  "train_batch_size": 16,
  "gradient_accumulation_steps": 2,
  "gradient_clipping": 0.5,
  "bf16": {"enabled": true},
  "optimizer": {"type": "Adam", "params": {"lr": 0.00001, "betas": [0.9, 0.95]}},
  "zero_optimization": {"stage": 1}
}
"""


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "ds.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(path, 2, **options)

    return read


def with_keys(**keys):
    return {TOTAL: 2, **keys}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("16,", "16, // für zwei").encode("latin-1"),
        "/* mine */\n" + CLEAN.replace("2,", "2, # two").replace("1}\n", "1,},\n"),
        CLEAN.replace("16,", "1.6e1,").replace("0.00001", "1e-5").replace(": 1}", ": 1.0}"),
        CLEAN.replace('"bf16"', '"bfloat16"').replace('{"stage": 1}', "true"),
        CLEAN.replace("{\n", '{"_comment": "a", "_comment": "b", "comment 2": {}, "fp16": null,\n'),
        CLEAN.replace("Adam", "adam").replace('"', "'"),
        CLEAN.replace("true", '"true"').replace(": 1}", ': "1"}'),
        CLEAN.replace("true", '"Yes"').replace(": 1}", ': " 1.0"}'),
        CLEAN.replace("true}", '1}, "fp16": {"enabled": "False", "loss_scale": "0e0"}'),
    ],
    ids=range(13),
)
def test_a_file_as_it_is_saved_or_typed_means_what_the_clean_one_does(read, content):
    config = read(content)
    assert config == read(CLEAN) == read_config(json.loads(CLEAN), 2)
    assert not config.notices
    assert config[MICRO] == 4 and type(config[TOTAL]) is int
    assert config.choice("optimizer") == ("Adam", {"lr": 1e-5, "betas": (0.9, 0.95)})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "0.5,",
            '0.5,\n  "gradient_clipping": 1,',
            r':5:24: "gradient_clipping" is given twice.*:4:',
        ),
        ('"bf16":', '"bf16"', r":5:10: syntax error: Expecting ':'"),
        ("1}\n}", "1}\n", r":9:1: syntax error: the file ends too soon"),
        ("1}\n}", "1}\n} /* ", "syntax error: a comment or string is not closed"),
        ("16", "BATCH", r':2:23: "train_batch_size" must be a whole .* not the text "BATCH,"'),
        ("16", '"16"', 'not the text "16"'),
        ("true", '"maybe"', 'must be true or false, not the text "maybe"'),
        ("true", "2", "must be true or false, not 2"),
        (": 1}", ': "1.5"}', r'must be a whole number from 0 to 3, not the text "1\.5"'),
        ('"bf16"', '"dataloader_drop_last": "false", "bf16"', "must be true or false"),
        ('"bf16"', '"data_types": {"keep_in_fp32_modules": ["("]}, "bf16"', "name patterns"),
        ("16", "16.5", r"must be a whole number from 1 up, not 16\.5"),
        ("16", "true", "must be a whole number from 1 up, not true"),
        ("16", "1e999", ":2:23: this number is too large"),
        ("0.5", "-1", r':4:24: "gradient_clipping" must be a number from 0 up, not -1'),
        ("0.00001", "null", '"optimizer.params.lr" must be a number from 0 up, not null'),
        ("0.5", "0,5", "syntax error"),
        ('"stage": 1', '"stage": 4', r':7:34: "zero_optimization.stage" must be .* 0 to 3, not 4'),
        ('{"enabled": true}', "true", r':5:11: "bf16" must be an object of keys, not true'),
        ("0.9, 0.95", "0.9", '"optimizer.params.betas" must be a list of two numbers'),
        ('"stage"', "\u201cstage\u201d", "has a stray quotation mark"),
        ('  "bf16"', '\xa0"bf16"', "has a stray quotation mark or space"),
        ("Adam", "Adamm", r'"Adamm", which is unknown; did you mean "Adam"\?'),
        ('"type": "Adam", ', "", '"optimizer" has no "type"'),
        ('"bf16"', '"fp16": {"enabled": true}, "bf16"', "both enabled"),
        ('"bf16"', '"bfloat16": {}, "bf16"', "the old name"),
    ],
)
def test_a_fault_is_named_with_its_place(read, old, new, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read(CLEAN.replace(old, new, 1))
    assert "ds.json" in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + " " * 2**20, "larger than 1 MiB"),
        ("[" * 500_000, "nested more than 32"),
        ('{"a":' * 100_000, "nested more than 32"),
        ('{"a":' * 40 + "1" + "}" * 40, "nested more than 32"),
        ("[1]", "must be an object of keys"),
        ("", "the file is empty"),
        ("\n".join(f"key{i}: 1" for i in range(50_000)), "and 49980 more"),
    ],
    ids=range(7),
)
def test_what_is_no_config_is_refused_at_once(read, content, message):
    with promptly(), pytest.raises(ConfigError, match=message):
        read(content)


def test_a_missing_file_and_a_dict_that_contains_itself(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.json: cannot read the config: No such file"):
        read_config(tmp_path / "absent.json", 1)
    config = {}
    config["fp16"] = config
    with pytest.raises(ConfigError, match="nested"):
        read_config(config, 1)


def test_damaged_files_are_read_or_refused_but_never_crash(read):
    generator, refusals = random.Random(0), 0
    for _ in range(400):
        at = generator.randrange(len(CLEAN))
        scrap = generator.choice([*"{}[],:\"'\\/#*-.e0\n\0", "'''", "/*", "null", "[]", "{}", ""])
        try:
            read(CLEAN[:at] + scrap + CLEAN[at + generator.choice([0, 1, 4, 20, 999]) :])
        except ConfigError:
            refusals += 1
    assert 0 < refusals < 400


def test_any_key_with_a_value_of_any_type_is_read_or_refused():
    refusals = 0
    for section, name in _paths(KEYS):
        for value in [
            [],
            [{}],
            {"enabled": []},
            {"type": [1]},
            "x",
            -1,
            2**2000,
            float("nan"),
            True,
        ]:
            for part in reversed(f"{section}{name}".split(".")):
                value = {part: value}
            try:
                read_config(with_keys(**value), 1)
            except ConfigError:
                refusals += 1
    assert refusals > 100


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((24, 3, 2), (24, 3, 2)),
        ((24, 3, None), (24, 3, 2)),
        ((24, None, 3), (24, 2, 3)),
        ((None, 3, 2), (24, 3, 2)),
        ((24, None, None), (24, 6, 1)),
        ((None, 3, None), (12, 3, 1)),
        (("auto", 3, 2), (24, 3, 2)),
        ((24, 3, "auto"), (24, 3, 2)),
        ((24, "auto", 2), (24, 3, 2)),
        ((24, 3, 3), "does not fit 4 ranks"),
        ((25, None, None), "does not fit 4 ranks"),
        ((4, 3, None), "does not fit 4 ranks"),
        ((4, None, 2), "does not fit 4 ranks"),
        ((None, None, 2), "must give"),
        (("auto", 3, "auto"), '"auto": train_batch_size, gradient_accumulation_steps'),
    ],
)
def test_batch_sizes_complete_each_other(given, expected):
    keys = TOTAL, MICRO, ACCUMULATION
    source = dict(zip(keys, given, strict=True))
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            read_config(source, 4)
    else:
        assert tuple(read_config(source, 4)[key] for key in keys) == expected


def test_auto_values_are_filled_or_listed_together():
    source = {
        MICRO: "auto",
        "fp16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "zero_optimization": {"reduce_bucket_size": "auto"},
    }
    with pytest.raises(ConfigError, match=f"{MICRO}, fp16.enabled, optimizer.params.lr. Write"):
        read_config(source, 1)
    auto = {MICRO: 3, "fp16.enabled": False}
    assert read_config(source, 1, auto=auto, replaced=["optimizer"])[TOTAL] == 3
    config = read_config(source, 1, auto={**auto, "optimizer.params.lr": 0.5})
    assert config.as_written["optimizer"]["params"] == config.choice("optimizer").params
    assert source["optimizer"]["params"] == {"lr": "auto"}


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ({"gradient_cliping": 1}, "gradient_clipping"),
        ({"stage": 2}, "zero_optimization.stage"),
        ({"zero_optimisation": {"stage": 2}}, "zero_optimization"),
        ({"bf16": {"enable": True}}, "bf16.enabled"),
        ({"optimizer": {"type": "SGD", "params": {"momentun": 1}}}, "optimizer.params.momentum"),
    ],
)
def test_a_misspelt_key_warns_or_in_strict_mode_raises(keys, meant):
    [notice] = read_config(with_keys(**keys), 1).notices
    assert notice.endswith(f'is unknown, and has no effect; did you mean "{meant}"?')
    with pytest.raises(ConfigError, match=f'did you mean "{meant}"'):
        read_config(with_keys(**keys), 1, strict=True)


def test_tuning_keys_and_features_that_are_off_make_one_line():
    zero = {"overlap_comm": True, "offload_param": {"device": "cpu"}, "cpu_offload_param": True}
    source = with_keys(zero_optimization=zero, amp={"enabled": False}, prescale_gradients=True)
    config = read_config(source, 1, strict=True)
    assert config == read_config(with_keys(), 1)
    [notice] = config.notices
    assert "zero_optimization.overlap_comm" in notice and "prescale_gradients" in notice


def test_features_that_would_change_the_result_are_all_named():
    source = with_keys(
        pipeline={"stages": 2},
        moe={"enabled": True},
        tensor_parallel={"autotp_size": 2},
        zero_optimization={"offload_optimizer": {"device": "nvme"}},
        optimizer={"type": "OneBitAdam", "params": {"freeze_step": 4}},
        scheduler={"type": "OneCycle"},
    )
    with pytest.raises(ConfigError) as caught:
        read_config(source, 1)
    for name in ["pipeline parallel", "MoE", "tensor parallel", "NVMe", "1-bit", "OneCycle"]:
        assert name in str(caught.value)


def test_the_migration_page_has_every_key_that_takes_effect_or_is_refused():
    words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/deepspeed.md").read_text()))

    def names(rules):
        for name, rule in rules.items():
            if isinstance(rule, Setting | Missing):
                yield name
            elif isinstance(rule, dict):
                yield from names(rule)

    assert not set(names(KEYS)) - words


def rates_of(make, steps, lr=8.0):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        assert scheduler.get_last_lr() == rates[-1:]
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda o: WarmupLR(o, 2, 6, 4), [2, 2, 4, 5.169925, 6, 6, 6, 6, 6]),
        (lambda o: WarmupDecayLR(o, 6, 0, 4, 2, "linear"), [0, 0, 2, 4, 3, 2, 1, 0, 0]),
        (lambda o: WarmupCosineLR(o, 5, 0.25, 2, 0.5, "linear"), [0, 2, 5, 7, 5, 4, 4, 4, 4]),
    ],
)
def test_schedules(make, expected):
    assert rates_of(make, len(expected)) == pytest.approx(expected)


def peak_of(kind, **params):
    scheduler = {"type": kind, "params": {"warmup_num_steps": 5, **params}}
    config = read_config(with_keys(scheduler=scheduler), 1)
    return max(rates_of(lambda optimizer: scheduler_from(config, optimizer), 20, 1e-5))


def test_where_a_warm_up_with_no_rate_stops():
    assert peak_of("WarmupLR") == 1e-5
    assert peak_of("WarmupDecayLR", total_num_steps=20, warmup_max_lr=None) == 1e-5
    with pytest.warns(UserWarning, match=r"rises to 0\.001"):
        assert peak_of("WarmupDecayLR", total_num_steps=20) == 0.001

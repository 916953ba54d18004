"""Transformers' Trainer."""

import transformers

from shoal._compat.subclassing import alias, overridable


class TrainerBase(transformers.Trainer):
    _on_move_model = overridable("_move_model_to_device")
    _on_wrap_model = overridable("_wrap_model")
    _on_prepare_input = overridable("_prepare_input")
    _on_clip_grad_norm = overridable("_clip_grad_norm")
    _on_get_grad_norm = overridable("_get_grad_norm")
    _on_save_model = overridable("_save")
    _on_save_optimizer = overridable("_save_optimizer_and_scheduler")
    _on_load_model = overridable("_load_from_checkpoint")
    _on_load_optimizer = overridable("_load_optimizer_and_scheduler")
    _on_load_best_model = overridable("_load_best_model")
    #: Whether another train() makes a new scheduler.
    _owns_scheduler = alias("_created_lr_scheduler")

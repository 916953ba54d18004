"""The installed libraries still have every private name that shoal._compat relies on."""

import importlib
import inspect
import pkgutil
import re
import runpy

import pytest
import torch
import torch.distributed as dist
from private_names import COMPAT, members_defined_in, uses_in

FSDP = "torch.distributed.fsdp._fully_shard"
ELASTIC = "torch.distributed.elastic"

# What each of these has as attributes.
ATTRIBUTES = {
    "signal": "_signal",
    "_signal": "getsignal",
    "torch": """_C _foreach_copy_ _fused_adam_ _fused_adamw_ _fused_sgd_ _scaled_mm
        _has_compatible_shallow_copy_type""",
    "torch:_C": """_disabled_torch_function_impl DisableTorchFunctionSubclass
        _set_storage_data_ptr_access_error_msg _current_graph_task_id""",
    "torch:UntypedStorage": "_cdata",
    "torch.autograd:Variable": "_execution_engine",
    "torch:Tensor": "_make_wrapper_subclass _use_count _version",
    "torch:ops.aten": "_foreach_div_ _foreach_mul_ _foreach_norm _foreach_zero_ _unsafe_view",
    "torch:ops.aten.mul_.Tensor": "_schema",
    "torch.utils": "_pytree",
    "torch.utils._pytree": "tree_map_only",
    "torch.nn:Module": "_apply",
    "torch.nn.modules.module": "_EXTRA_STATE_KEY_SUFFIX",
    "torch.distributed.distributed_c10d": "_get_default_group",
    "torch.distributed:ProcessGroup": """_device_types _get_backend _register_backend
        _set_default_backend""",
    "torch.distributed:ProcessGroupGloo._Options": "_timeout",
    "torch.distributed.tensor:DTensor": "_local_tensor",
    "torch.distributed.tensor.placement_types": "_StridedShard",
    "torch.distributed.fsdp": "_fully_shard",
    "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
    FSDP: "_fsdp_collectives _fsdp_param",
    f"{FSDP}._fsdp_collectives": "DefaultAllGather DefaultReduceScatter",
    f"{ELASTIC}.multiprocessing.api": "_terminate_process_handler",
    f"{ELASTIC}.rendezvous.utils": "_parse_rendezvous_config",
    f"{ELASTIC}.agent.server.local_elastic_agent:LocalElasticAgent": """_exit_barrier
        _monitor_workers _restart_workers _start_workers""",
    "transformers:Trainer": """_clip_grad_norm _get_grad_norm _load_best_model _load_from_checkpoint
        _load_optimizer_and_scheduler _move_model_to_device _prepare_input _save _wrap_model
        _save_optimizer_and_scheduler""",
    "transformers:PreTrainedModel": """_from_config _keep_in_fp32_modules
        _keep_in_fp32_modules_strict""",
    "transformers:PreTrainedConfig": "_attn_implementation",
    "transformers:GenerationMixin": "_get_stopping_criteria",
}

# What the source of each of these refers to: attributes of instances, flags and keywords.
MENTIONS = {
    "torch.nn:Module": "_buffers _forward_hooks _forward_pre_hooks _modules",
    "torch.nn.parallel:DistributedDataParallel": "_ddp_params_and_buffers_to_ignore",
    "torch:GradScaler": "_amp_foreach_non_finite_check_and_unscale_",
    "torch.optim:Optimizer": "_optimizer_step_post_hooks _optimizer_step_pre_hooks",
    "torch.optim.lr_scheduler:LRScheduler": "_opt_called _wrapped_by_lr_sched",
    "torch._dynamo.decorators:assume_constant_result": "_dynamo_marked_constant",
    f"{FSDP}._fsdp_state:FSDPState": "_fsdp_param_group _is_root",
    f"{FSDP}._fsdp_param_group": "_sharded_state",
    f"{ELASTIC}.agent.server:SimpleElasticAgent": "_remaining_restarts _store",
    f"{ELASTIC}.agent.server.local_elastic_agent:LocalElasticAgent": "_pcontext",
    "accelerate:Accelerator.prepare_optimizer": "_is_accelerate_prepared",
    "transformers:Trainer": "_created_lr_scheduler",
    "transformers:GenerationConfig.from_pretrained": "_from_model_config",
    "transformers.utils.hub:cached_files": "_raise_exceptions_for_missing_entries",
}

# The same, for the patch that only releases of torch before 2.15 get.
OLDER_MENTIONS = {
    f"{FSDP}._fsdp_param:FSDPParam": "_unsharded_param sharded_param",
    f"{FSDP}._fsdp_param_group:FSDPParamGroup": """_orig_dtype _reduce_dtype fsdp_params
        post_backward""",
}
ALL_MENTIONS = MENTIONS | OLDER_MENTIONS

TESTED_SINGLY = {"_FR_SELF_RECORDING_BACKENDS"}


@pytest.mark.parametrize("module", COMPAT)
def test_each_module_imports(module):
    assert importlib.import_module(module).__doc__


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_attributes(path):
    owner = pkgutil.resolve_name(path)
    assert [name for name in ATTRIBUTES[path].split() if not hasattr(owner, name)] == []


@pytest.mark.parametrize("path", ALL_MENTIONS if torch.__version__ < "2.15" else MENTIONS)
def test_mentions(path):
    words = set(re.findall(r"\w+", inspect.getsource(pkgutil.resolve_name(path))))
    assert set(ALL_MENTIONS[path].split()) - words == set()


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older releases may have no such set")
def test_the_set_of_backends_that_record_their_own_calls():
    assert isinstance(dist.distributed_c10d._FR_SELF_RECORDING_BACKENDS, set)


def test_the_function_that_the_supervisor_runs_a_module_with():
    inspect.signature(runpy._run_module_as_main).bind("name")


def test_every_name_is_listed_here():
    listed = " ".join([*ATTRIBUTES.values(), *ALL_MENTIONS.values(), *TESTED_SINGLY]).split()
    used = {name for tree in COMPAT.values() for name, _, _ in uses_in(tree)}
    assert used - members_defined_in(COMPAT["shoal._compat.subclassing"]) - set(listed) == set()

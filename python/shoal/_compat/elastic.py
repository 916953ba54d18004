"""torchrun's agent and its settings."""

from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import api
from torch.distributed.elastic.rendezvous import utils

from shoal._compat.subclassing import alias, overridable

#: A signal handler that raises SignalException.
raise_signal_exception = api._terminate_process_handler
parse_rendezvous_config = utils._parse_rendezvous_config


class AgentBase(LocalElasticAgent):
    start_workers = overridable("_start_workers")
    restart_workers = overridable("_restart_workers")
    monitor_workers = overridable("_monitor_workers")
    exit_barrier = overridable("_exit_barrier")
    processes = alias("_pcontext")
    store = alias("_store")
    remaining_restarts = alias("_remaining_restarts")

"""The sharded optimizer against DDP, FSDP2 and DeepSpeed."""

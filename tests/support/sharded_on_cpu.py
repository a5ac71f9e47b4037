"""The command line under Accelerate's FSDP, which by itself it turns on only for GPUs."""

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin

from cuelab.cli.main import main

plain = Accelerator.__init__


def sharded(self, **options):
    plain(self, **options)
    self.state.distributed_type = DistributedType.FSDP
    self.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )


Accelerator.__init__ = sharded
main()

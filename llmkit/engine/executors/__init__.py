"""Executors start and kill ranks, and report their exits. They know nothing of steps."""

from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import EngineConfig
from llmkit.engine.executors.interface import Executor
from llmkit.engine.executors.local import open_local_executors


def open_executors(config: EngineConfig, checkpoint: Checkpoint) -> list[Executor]:
    """Create one executor for each replica."""
    if config.scaling.distributed_executor_backend == "ray":
        from llmkit.engine.executors.ray.executor import RayCluster

        return list(RayCluster(config, checkpoint).executors)
    return list(open_local_executors(config.device.ranks, config.scaling.data_parallel_size))

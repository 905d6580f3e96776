"""The worker process: one rank, which imports torch and owns a device."""

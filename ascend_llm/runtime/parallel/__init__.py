"""A worker process for each rank. The caller schedules and holds no device, so it cannot hang on one."""

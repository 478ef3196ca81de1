"""Runs the steps that the engine plans: loading, executors, recorded graphs and parallel workers."""

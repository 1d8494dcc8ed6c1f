"""Devices, executors, threads and progress. Settings apply to one call and its threads, never to the process."""

"""`native-ops bench`: each installed workload, checked and then timed beside stock PyTorch."""

"""`torch.tril` on NVIDIA GPUs, on the op kit: a table, a plan and a kernel."""

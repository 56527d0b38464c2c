"""An example plug-in for native-ops. Its entry points are in `tril.ops`, `backend` and `median`."""

"""An example plug-in for native-ops. Its entry points are in `backend` and `median`."""

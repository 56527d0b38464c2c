"""What `native-ops` can do: one module or folder for each command."""

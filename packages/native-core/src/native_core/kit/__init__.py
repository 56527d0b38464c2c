"""The op kit."""

"""From the dispatcher to an override: the registry, its switches, and the router of each slot."""

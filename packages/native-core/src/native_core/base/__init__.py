"""What every other layer may use: settings, element types, errors and files."""

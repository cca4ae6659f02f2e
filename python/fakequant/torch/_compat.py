"""Every name that we use and PyTorch does not promise. Check each on an upgrade."""

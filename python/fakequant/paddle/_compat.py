"""Every name that we use and Paddle does not promise. Check each on an upgrade."""

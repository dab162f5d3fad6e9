"""What every request passes, whatever its protocol: keys, limits and the connection."""

"""`lorakit models`."""

"""From the arguments of a call to checked sequences. Runs on the caller's thread."""

"""Records events, keeps them in files, and explains them. Nothing here needs torch."""

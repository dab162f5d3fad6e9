"""From logits to tokens: one plan, which is carried out on the host or on a GPU."""

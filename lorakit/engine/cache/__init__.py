"""What each sequence holds of keys, values and recurrent state, and which prefixes can be found again."""

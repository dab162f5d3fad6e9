"""The families in which most blocks keep a recurrent state in the place of attention."""

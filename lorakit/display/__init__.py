"""Views for notebooks and terminals: static HTML, and a rich twin of each."""

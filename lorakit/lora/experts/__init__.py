"""Adapters on a mixture's experts and router.

transformers keeps one projection of all of a layer's experts in a 3-D parameter, a *stack*. To a backend, each
expert's matrix in it is an ordinary site. So an adapter with a module for each expert needs only its names mended,
and one that PEFT trained on the stacks is cut into a pair for each expert.
"""

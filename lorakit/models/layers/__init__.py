"""The layers that families build their blocks from.

A layer's constructor packs its weights with a `Packer`. That also declares where adapters can
change it, and which cache it needs.
"""

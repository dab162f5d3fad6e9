"""The API of LoRAX and TGI."""

"""The backend for NVIDIA cards: FlashInfer's attention, Triton kernels and CUDA graphs."""

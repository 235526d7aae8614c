"""LoRA on a worker: the matrices that adapters may add to, and the slots that hold them."""

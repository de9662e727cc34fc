"""The E-step of a batch of GMMs as Triton kernels. Importing a submodule imports Triton.

As in flash attention, the frames × components logits exist only a block at a time.

Tensor cores have no float32 product, so each operand is a sum of float16 *pieces* of 11 significant
bits. Two pieces are about as accurate as float32. To fit float16's range, the frames of each GMM
are standardised to u = (frame - centre) / radius, within [-1, 1].

Block sizes are powers of two, so the columns of [u, u², 1, 1] are split into *spans*: the 80
columns of 39 features are 64 + 16. An *operand* is a tuple of blocks, indexed [span][piece].
"""

"""FlashAttention's `flash_attn.layers`."""

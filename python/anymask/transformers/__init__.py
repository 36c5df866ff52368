"""Hugging Face transformers 5. After `register()`, a model takes `attn_implementation="anymask"`."""


def register(name: str = "anymask") -> None:
    """Registers the attention function and the mask function under `name`, and patches what has no public hook."""
    import transformers

    if int(transformers.__version__.split(".")[0]) < 5:
        raise RuntimeError(f"transformers is version {transformers.__version__}, but anymask needs 5 or later")
    from . import _patches
    from ._attend import attend
    from ._model_mask import make_mask

    transformers.AttentionInterface.register(name, attend)
    transformers.AttentionMaskInterface.register(name, make_mask)
    _patches.install(name)


__all__ = ["register"]

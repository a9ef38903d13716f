"""Tools that use the training code, which knows nothing of them."""

"""Other libraries' calls in anymask's terms."""

"""What `python -m anymask bench` times."""

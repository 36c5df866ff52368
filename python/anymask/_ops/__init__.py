"""The public calls, and the PyTorch operators behind them."""

"""The command line: `python -m anymask info` and `python -m anymask bench`."""

import argparse
import re
from pathlib import Path

import torch

from . import __version__, attention, backends
from ._bench.run import DEFAULT_SUITES, SUITES, Settings, run


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _info() -> None:
    print(f"anymask {__version__}, PyTorch {torch.__version__}")
    for name, available, detail in backends():
        fault = _fault_of(name, detail) if available else detail
        print(f"  {name:<9} {'cannot run:' if fault else 'works:':<12} {fault or detail}")


def _fault_of(backend: str, card: str) -> str | None:
    """Runs a kernel, since only that shows whether the driver can load this build's code."""
    if backend != "cpu" and not torch.cuda.is_available():
        return "this PyTorch cannot use the GPU; install a build of it with CUDA"
    gpus = (
        []
        if backend == "cpu"
        else [n for n in range(torch.cuda.device_count()) if torch.cuda.get_device_name(n) == card]
    )
    try:
        ones = torch.ones(1, 1, 128, 64, dtype=torch.float16, device=gpus[0] if gpus else "cpu")
        return None if attention(ones, ones, ones, backend=backend).equal(ones) else "a test call gave a wrong result"
    except (RuntimeError, ValueError) as error:
        return str(error)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m anymask")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="say which back ends work here, and why the others do not")
    bench = commands.add_parser("bench", help="time anymask beside the other attention kernels that are installed")
    bench.add_argument(
        "suites", nargs="*", help=f"all, or of: {', '.join(SUITES)}; default: {' '.join(DEFAULT_SUITES)}"
    )
    bench.add_argument("--backend", choices=[status.name for status in backends()], help="default: the fastest here")
    bench.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="default: bfloat16; on CPUs float32")
    bench.add_argument("--only", type=_pattern, default="", help="a regular expression over the rows' names")
    bench.add_argument("--backward", action="store_true", help="time the backward pass too")
    bench.add_argument("--flex", action="store_true", help="add FlexAttention, which compiles for each row")
    bench.add_argument("--peers", type=lambda text: text.split(","), help="only these, with commas between")
    bench.add_argument("--hot", action="store_true", help="time on a GPU under sustained load, not from a cold L2")
    bench.add_argument("--seed", type=int, default=0, help="draws other masks of the same kinds")
    bench.add_argument("--json", type=Path, help="write the rows to this file")
    args = parser.parse_args()
    if args.command == "info":
        return _info()
    try:
        run(Settings(*(getattr(args, name) for name in Settings._fields)))
    except (ValueError, TypeError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()

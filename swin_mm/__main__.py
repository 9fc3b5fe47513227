"""`python -m swin_mm`, which `torchrun -m swin_mm train ...` needs."""

from swin_mm.cli import main

if __name__ == "__main__":
    main()

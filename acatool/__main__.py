"""`python -m acatool`, which torchrun needs."""

from acatool.cli import main

main()

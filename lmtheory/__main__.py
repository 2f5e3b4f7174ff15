"""`python -m lmtheory`."""

from ._cli.app import main

main()

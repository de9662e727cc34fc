"""`python -m anger`."""

from anger.cli.main import main

main()

"""`python -m simstudy`."""

from simstudy.cli import main

main()

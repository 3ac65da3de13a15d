"""The functions and objects that the command line and notebooks share."""

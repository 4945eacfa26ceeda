"""The relay's workers: accepting them, their messages and their exits."""

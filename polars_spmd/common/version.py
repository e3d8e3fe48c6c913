"""The package's version. Asking the installed metadata would slow the start of every rank."""

VERSION = "0.1.0"

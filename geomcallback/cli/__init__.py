"""The command line, with one module a command. A command imports PyTorch only when it runs."""

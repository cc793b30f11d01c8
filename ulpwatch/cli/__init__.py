"""The `ulpwatch` command line. A new command goes in `commands/`, and is registered in `main.build`."""

"""The `dimred` command: one small Click file per subcommand."""

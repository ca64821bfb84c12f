"""What the commands do: the REPL, serve, demo, doctor, bench, masks and compare."""

"""The HTTP server: OpenAI's and Anthropic's APIs over the engine.

A request passes through `access`, then `app` hands it to the module of its wire format, which
turns the body into a `Job`. `service` submits that to the engine, `reply` gathers the tokens into
parts, and the format's `Writer` turns those into its own events.
"""

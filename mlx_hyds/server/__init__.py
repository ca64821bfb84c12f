"""The HTTP server: OpenAI's and Anthropic's APIs over the engine.

A request passes through `access`, then `app` hands it to the module of its wire format, which
reads the body as a `Job`. `service` submits that to the engine, `reply` gathers the tokens into
parts, and the format's `Writer` sends those as its own events.
"""

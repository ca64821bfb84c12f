
raise SystemExit("an encoder must never be run")
TOOLS_TEMPLATE = "Call <{dsml_token}tool_calls> after {thinking_end_token}:\n{tool_schemas}\n"
response_format_template: str = ("Shape: " "{schema}")
REASONING_EFFORT_PROMPTS: dict = {"low": "", "high": "Think well. ", "max": "Think best. "}
DEFAULT_REASONING_EFFORT = "low"

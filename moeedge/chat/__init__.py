"""Messages and tools to a prompt, and tokens to content, reasoning and tool calls, for every interface."""

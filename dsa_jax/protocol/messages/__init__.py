"""The dialect of Anthropic's /v1/messages."""

"""The dialect of OpenAI's /v1/responses."""

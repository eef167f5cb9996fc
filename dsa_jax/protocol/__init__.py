"""OpenAI's chat and completion formats as pydantic models, for every front end that speaks them."""

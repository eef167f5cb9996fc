"""`dsa-jax serve`: OpenAI's HTTP API in front of an engine.

`run` starts and stops the process. `app` has the routes, `completions` answers one request, and
`http` has what that needs of the connection.
"""

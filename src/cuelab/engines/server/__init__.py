"""An engine on one or more inference servers or hosted services.

`connect` finds out what a server is, `engine` turns rollouts into calls, and `transport` delivers
them. `watch` checks after a failure that a server still holds the same model.

A server that takes token ids is checked by `identity`, and its calls are worded by `dialects`. One
that takes only text is checked by `text_path`, and its calls are worded by `text_dialect` with the
help of `services`, `ollama` and `chats`.
"""

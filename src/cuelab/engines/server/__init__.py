"""An engine on one or more inference servers.

`engine` turns rollouts into calls, `dialects` words each call for one kind of server, and
`transport` delivers it. `identity` checks at the start that a server holds the model that the user
named, and `watch` that it still holds the same one after a failure.
"""

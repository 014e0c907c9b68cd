"""Generation with continuous batching.

A step is three functions with no threads in them: `scheduler.plan`, `step.run` and `step.commit`. They work on an
`Engine` and on `Request`s. `Admission` makes the requests, and `Driver` takes the steps for all threads that wait.
"""

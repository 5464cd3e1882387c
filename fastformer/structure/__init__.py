"""Finds out what a module computes, so that no table has to name its class.

| File       | Job                                                                   |
| symbolic   | runs a method on symbols, and gives its dataflow                      |
| conditions | what that run read from the modules, and whether another one agrees   |
| matcher    | keeps what a pattern made of each dataflow, by class and kind of call |
| links      | reads calls that take one tensor and give one, and gates              |
| trials     | runs, on small real tensors, code that its dataflow shows to be pure  |
"""

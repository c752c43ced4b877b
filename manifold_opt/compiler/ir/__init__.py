"""The program: tapes translated to a functional graph, and the passes that improve it."""

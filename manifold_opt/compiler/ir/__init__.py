"""The program, which is a functional graph, and the passes that improve it."""

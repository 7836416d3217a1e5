"""The engine that every analysis runs on. `engine.evaluate` has the steps in their order."""
